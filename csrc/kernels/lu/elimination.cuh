// Gaussian elimination with partial pivoting, on a matrix in registers. Each of a team's TR threads
// holds RM whole rows of CN columns. A team is a part of a warp, a block, or each block of a
// cluster.
//
// Rows never move. Each one knows its `place` after LAPACK's exchanges so far, which settles ties
// as LAPACK does. Columns do move: the update that finishes a pack of them shifts the rest to the
// left, so the loop stays rolled while every index of a register is a constant. Up to `Copies` of
// the loop follow each other, each for a `chunk` of columns fewer: more run faster, and compile
// slower.
#pragma once
#include "pivot.cuh"
#include "stage.cuh"

constexpr int kMostClusterBlocks = 8;

template <typename T, int TR, int RM, int CN, bool Clustered, int Copies>
struct Elimination {
  static constexpr int rows = TR * RM, lanes = lesser(TR, 32), warps = TR / lanes;
  static constexpr int width = pack_width<T>;
  static constexpr int chunk = lesser(CN, greater(CN / Copies, 16));
  // A warp or more waits on latency, so each candidate prepares its divisor while the best is
  // sought.
  static constexpr bool ahead = lanes == 32;
  static_assert(!Clustered || warps > 1, "a block of a cluster needs several warps");

  // A candidate for the pivot's row, from the current pack on.
  struct alignas(16) Offer {
    Bid<T> bid;
    alignas(16) Divisor<T> divisor;
    alignas(16) FullPack<T> packs[CN / width];
  };
  struct Inbox {
    Offer offers[2][kMostClusterBlocks];
    Mailbox boxes[2];
  };
  // Offers alternate between two sets, so one barrier serves a step.
  struct Board {
    Stage<T, rows, CN> stage;
    Offer offers[2][warps];
  };

  Board& board;
  Inbox* inbox;
  int member, block, blocks;  // the last two are of a cluster
  int place[RM];              // -1 for padding
  int exchanges = 0;
  Bid<T> bid;          // the best of this warp, or smaller team, for the next pivot
  Divisor<T> divisor;  // of this thread's own best
  T at[RM][CN];

  DEVICE Elimination(Board& board, int member, Inbox* inbox = nullptr, int block = 0,
                     int blocks = 1)
      : board(board), inbox(inbox), member(member), block(block), blocks(blocks) {}

  // In this block's stage.
  DEVICE int row(int i) const { return i * TR + member; }
  MEMBER void sync_team() { warps == 1 ? sync_warp() : sync_block(); }

  // Rows are where they started. The whole matrix has m.
  DEVICE void reset_places(int m) {
#pragma unroll
    for (int i = 0; i < RM; ++i) place[i] = block * rows + row(i) < m ? block * rows + row(i) : -1;
  }

  // Replaces each row of the stage by the row of the packed factors that belongs at its place.
  DEVICE void factor(int m, int n, bool conjugated) {
    reset_places(m);
#pragma unroll
    for (int i = 0; i < RM; ++i) {
#pragma unroll
      for (int c = 0; c < CN; c += width) {
        const FullPack<T> pack = board.stage.pack(row(i), c);
#pragma unroll
        for (int e = 0; e < width; ++e) at[i][c + e] = conjugated ? conj(pack.at[e]) : pack.at[e];
      }
      spoil_unless_finite(at[i]);
    }
    const int steps = lesser(m - 1, n);
    int first = 0;  // the column that at[.][0] holds
    bool done = steps <= 0;
    prepare<0>(0);
    static_for<0, CN / chunk>([&](auto phase) {
      constexpr int Reach = CN - decltype(phase)::value * chunk;
#pragma unroll 1
      while (!done && n - first > Reach - chunk) {
        static_for<0, width>([&](auto index) {
          constexpr int S = decltype(index)::value;
          if (S == 0 || first + S < steps) step<S, Reach>(first);
        });
        done = first + width >= steps;
        if (first + width <= steps) first += width;
      }
    });
#pragma unroll
    for (int c = 0; c < CN; c += width) {
      if (first + c >= n) break;
#pragma unroll
      for (int i = 0; i < RM; ++i) board.stage.pack(row(i), first + c) = pack_of(i, c);
    }
  }

 private:
  // A row of NaN is the first pivot's, and so spoils all of the factors.
  MEMBER void spoil_unless_finite(T (&row)[CN]) {
    T probes[2] = {T(0), T(0)};
#pragma unroll
    for (int c = 0; c < CN; ++c) probes[c % 2] = probes[c % 2] + row[c] * Real<T>(0);
    if (is_zero(probes[0] + probes[1])) return;
#pragma unroll
    for (int c = 0; c < CN; ++c) row[c] = not_a_number<T>();
  }

  DEVICE FullPack<T> pack_of(int i, int c) const {
    FullPack<T> pack;
#pragma unroll
    for (int e = 0; e < width; ++e) pack.at[e] = at[i][c + e];
    return pack;
  }

  // Finds the best row of this thread's warp, or smaller team, in the column j that at[.][S] holds.
  template <int S>
  DEVICE void prepare(int j) {
    T entry;
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      const Bid<T> own{place[i] >= j ? Bid<T>::size_of(at[i][S]) : 0, rank_of(i, j)};
      if (i == 0 || own.beats(bid)) bid = own, entry = at[i][S];
    }
    if constexpr (ahead) divisor = Divisor<T>(entry);
    bid = bid.template best_among<lanes>();
  }
  // The first place has the greatest rank, and finished rows have the least.
  DEVICE unsigned rank_of(int i, int j) const { return ~unsigned(place[i] - j); }

  // Eliminates column first + S. At most Reach columns are left from `first` on.
  template <int S, int Reach>
  DEVICE void step(int first) {
    const int j = first + S;
    Offer* offer = &board.offers[j & 1][member / lanes];
    if (warps > 1 && member % lanes == 0) offer->bid = bid;
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      if (rank_of(i, j) != bid.rank || (warps > 1 && place[i] < j)) continue;
      if (ahead) offer->divisor = divisor;
#pragma unroll
      for (int c = 0; c < Reach; c += width) offer->packs[c / width] = pack_of(i, c);
    }
    sync_team();  // publishes each warp's offer
    unsigned rank = bid.rank;
    if constexpr (warps > 1) offer = best_of<warps>(board.offers[j & 1], warps, rank);
    if constexpr (Clustered)
      offer = best_of<kMostClusterBlocks>(trade<Reach>(*offer, j), blocks, rank);

    const int chosen = j + int(~rank);
    exchanges += chosen != j;
    const FullPack<T> head = offer->packs[0];
    const Divisor<T> pivot = ahead ? offer->divisor : Divisor<T>(head.at[S]);
    T factor[RM];  // minus the entries of L, and zero for finished rows
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      place[i] = place[i] == chosen ? j : place[i] == j ? chosen : place[i];
      const bool below = place[i] > j && !is_zero(head.at[S]);
      const T quotient = pivot.divide(at[i][S]);
      factor[i] = below ? -quotient : T(0);
      at[i][S] = below ? quotient : at[i][S];
#pragma unroll
      for (int e = S + 1; e < width; ++e) at[i][e] = multiply_add(factor[i], head.at[e], at[i][e]);
    }
    constexpr bool last = S == width - 1;
    FullPack<T> finished[RM];
#pragma unroll
    for (int i = 0; i < RM; ++i) finished[i] = pack_of(i, 0);
    // The next pivot is sought as soon as its column is ready, and the other updates hide that.
    if (!last) prepare<(S + 1) % width>(j + 1);
#pragma unroll
    for (int c = width; c < Reach; c += width) {
      const FullPack<T> pack = offer->packs[c / width];
#pragma unroll
      for (int i = 0; i < RM; ++i) {
        if (last && c == width) board.stage.pack(row(i), first) = finished[i];
#pragma unroll
        for (int e = 0; e < width; ++e) {
          at[i][c + e - (last ? width : 0)] = multiply_add(factor[i], pack.at[e], at[i][c + e]);
        }
      }
      if (last && c == width) prepare<0>(j + 1);
    }
    if (last && Reach == width) {
#pragma unroll
      for (int i = 0; i < RM; ++i) board.stage.pack(row(i), first) = finished[i];
    }
  }

  // The best of `count` offers, and its rank. `count` is a power of two, at most Most.
  template <int Most>
  DEVICE Offer* best_of(Offer* offers, int count, unsigned& rank) const {
    static_assert(Most <= 8, "an offer's index must fit in three bits");
    const auto tagged = [&](int index) {
      const Bid<T> bid = offers[index & (count - 1)].bid;
      return Bid<T>{bid.size, bid.rank * 8 + (index & (count - 1))};
    };
    Bid<T> bids[Most];
    if constexpr (Most <= 4) {
#pragma unroll
      for (int w = 0; w < Most; ++w) bids[w] = tagged(w);
#pragma unroll
      for (int half = Most / 2; half > 0; half /= 2) {
#pragma unroll
        for (int w = 0; w < half; ++w) bids[w].raise(bids[w + half]);
      }
    } else {
      bids[0] = tagged(member).template best_among<32>();
    }
    rank = int(bids[0].rank) >> 3;
    return offers + bids[0].rank % 8;
  }

  // Sends this block's best offer to every block of the cluster, and returns all of theirs.
  template <int Reach>
  DEVICE Offer* trade(const Offer& best, int j) const {
    constexpr int parcels = (sizeof(Offer) - (CN - Reach) * sizeof(T)) / sizeof(Parcel);
    Offer* const offers = inbox->offers[j & 1];
    Mailbox& box = inbox->boxes[j & 1];
#pragma unroll
    for (int first = 0; first < parcels; first += 32) {
      const int e = first + member % 32;
      if (e >= parcels) break;
      const Parcel parcel = reinterpret_cast<const Parcel*>(&best)[e];
#pragma unroll
      for (int first_peer = 0; first_peer < kMostClusterBlocks; first_peer += warps) {
        const int peer = first_peer + member / 32;
        if (peer < blocks)
          send_parcel(reinterpret_cast<Parcel*>(offers + block)[e], parcel, box, peer);
      }
    }
    if (member == 0) expect_mail(box, blocks * parcels * sizeof(Parcel));
    await_mail(box, j >> 1 & 1);
    return offers;
  }
};
