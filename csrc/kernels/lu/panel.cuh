// LU with partial pivoting of a matrix, or of a panel of one, that fits on chip.
//
// In    a      (m, n), any strides
//       order  (m), unless `fresh`: the permutation so far
// Out   lu     (m, n), packed; may alias a
//       order  with this panel's exchanges
//       moves  (3, n), optional, for n <= m: the row that goes to each of the first places; the
//       place
//              that each of the first rows goes to; and numbers that add up to the count of
//              exchanges. No other row moves
// Needs n <= CN, and m <= TR RM `blocks`. With several teams in a block, it must be `fresh` and
// have no `moves`
#pragma once
#include "elimination.cuh"

template <typename T, int TR, int RM, int CN, int Threads, int MinBlocks, bool Clustered>
struct Panel {
  static constexpr int threads = Threads, min_blocks = MinBlocks, teams = Threads / TR;
  using Team = Elimination<T, TR, RM, CN, Clustered, 4>;
  static constexpr int rows = Team::rows;

  struct Args {
    View<T> a, lu;
    Indices order;
    View<int> moves;
    Index count, m, n, blocks, fresh;
  };
  struct Shared {
    Staggered<typename Team::Board> boards[teams];
    int place[teams][rows], origin[teams == 1 ? rows : 1];
    alignas(16) char inbox[Clustered ? sizeof(typename Team::Inbox) : 1];
  };

  MEMBER void run(const Args& args, Shared& shared) {
    const int blocks = Clustered ? args.blocks : 1, block = block_index() & (blocks - 1);
    const Index first = Index(block_index() / unsigned(blocks)) * teams;
    const int m = args.m, n = args.n, top = block * rows;
    const Mover<T, rows, CN, teams, Threads> mover{covered(args.count - first, teams),
                                                   covered(m - top, rows), n};
    const auto stage_of = [&](int team) -> auto& { return shared.boards[team].stage; };
    const auto each_row = [&](auto&& f) {
      mover.template each<1, rows>([&](int team, int, int i) {
        if (team < mover.live && i < mover.m) f(team, i);
      });
    };
    mover.fetch(args.a.matrix(first).from(mover.m ? top : 0, 0), stage_of);
    const bool fresh = teams > 1 || args.fresh, has_moves = teams == 1 && args.moves;
    if (!fresh) {
      each_row([&](int t, int i) { shared.origin[i] = args.order.read(first + t, top + i); });
    }
    const auto inbox = reinterpret_cast<typename Team::Inbox*>(shared.inbox);
    if constexpr (Clustered) {
      if (thread_index() < 2) open_mailbox(inbox->boxes[thread_index()]);
    }
    await_copies<0>();
    // Publishes the stages and the mailboxes. All is read now, so any row may be overwritten.
    if constexpr (Clustered) {
      sync_cluster();
    } else {
      sync_block();
    }

    const int own = teams == 1 ? 0 : thread_index() / TR;
    Team team(shared.boards[own], thread_index() % TR, inbox, block, blocks);
    team.factor(m, n, is_complex<T> && args.a.conjugated);
#pragma unroll
    for (int i = 0; i < RM; ++i) shared.place[own][team.row(i)] = team.place[i];
    sync_block();  // publishes the factors and their places

    mover.store(args.lu.matrix(first), stage_of, [&](int t, int i) { return shared.place[t][i]; });
    each_row([&](int t, int i) {
      const int row = top + i, place = shared.place[t][i];
      args.order.write(first + t, place, fresh ? row : shared.origin[i]);
      if (!has_moves) return;
      if (place < n) args.moves.matrix(first + t).at(0, place) = row;
      if (row < n) args.moves.matrix(first + t).at(1, row) = place;
    });
    if (has_moves && block == 0) {
      for (int j = team.member; j < n; j += TR) {
        args.moves.matrix(first).at(2, j) = j == 0 ? team.exchanges : 0;
      }
    }
  }
};
