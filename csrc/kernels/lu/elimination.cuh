// Gaussian elimination with partial pivoting, on a matrix in registers. Each of a team's TR threads
// holds RM whole rows of CN columns. A team is a part of a warp, a block, or each block of a
// cluster.
//
// Rows never move. Each one knows its `place` after LAPACK's exchanges so far, which settles ties
// as LAPACK does. Columns do move: the update that finishes a pack of them shifts the rest to the
// left, so the loop stays rolled while every index of a register is a constant.
#pragma once
#include "pivot.cuh"
#include "stage.cuh"

constexpr int kMostClusterBlocks = 8;

template <typename T, int TR, int RM, int CN, bool Clustered, bool Eager = true>
struct Elimination {
  static constexpr int rows = TR * RM, lanes = lesser(TR, 32), warps = TR / lanes;
  static constexpr int width = pack_width<T>;
  static constexpr int chunk = lesser(CN, greater(CN / 4, 8));  // columns are skipped in these
  static constexpr bool eager = Eager || warps == 1;
  static_assert(!Clustered || warps > 1, "a block of a cluster needs several warps");

  // A candidate for the pivot's row, from the current pack on.
  struct alignas(16) Offer {
    Bid<T> bid;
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
  T at[RM][CN];

  DEVICE Elimination(Board& board, int member, Inbox* inbox = nullptr, int block = 0,
                     int blocks = 1)
      : board(board), inbox(inbox), member(member), block(block), blocks(blocks) {}

  // In this block's stage. A warp's rows are adjacent, so that padding leaves whole warps idle.
  DEVICE int row(int i) const { return member / lanes * lanes * RM + i * lanes + member % lanes; }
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
    const bool idle = warps > 1 && block * rows + member / lanes * lanes * RM >= m;
    int first = 0;  // the column that at[.][0] holds
#pragma unroll 1
    for (;; first += width) {
      static_for<0, width>([&](auto index) {
        constexpr int S = decltype(index)::value;
        if (first + S < steps) step<S>(first, n - first, idle);
      });
      if (first + width > steps) break;
    }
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

  // Eliminates column first + S. From `first` on, `columns` are left.
  template <int S>
  DEVICE void step(int first, int columns, bool idle) {
    const int j = first + S;
    // A rank is ~(place - j): the first place has the greatest, and finished rows the least.
    Bid<T> bid{0, 0};
#pragma unroll
    for (int i = 0; i < RM; ++i) {
      const Bid<T> own{place[i] >= j ? Bid<T>::size_of(at[i][S]) : 0, ~unsigned(place[i] - j)};
      i == 0 ? void(bid = own) : bid.raise(own);
    }
    const int lane = thread_index() % 32;
    const unsigned winners = lanes == 1 ? ~0u : bid.template winners<lanes>();
    const bool wins = lanes == 32 ? lane == highest_bit(winners) : winners >> lane & 1;
    Offer* offer = &board.offers[j & 1][member / lanes];
    // Writes the packs [Begin, End) of the row that this thread bids for.
    const auto post = [&](int begin, int end) {
#pragma unroll
      for (int i = 0; i < RM; ++i) {
        if (RM > 1 && ~unsigned(place[i] - j) != bid.rank) continue;
#pragma unroll
        for (int c = begin; c < end; c += width) {
          if (c % chunk == 0 && c > 0 && c >= columns) break;
          offer->packs[c / width] = pack_of(i, c);
        }
      }
    };
    if (wins) offer->bid = bid, post(0, eager ? CN : width);
    sync_team();  // publishes each warp's offer
    if constexpr (warps > 1) {
      Offer* const best = best_of(board.offers[j & 1], warps);
      if (!eager && best == offer && wins) post(width, CN);
      if constexpr (Clustered) {
        if (!eager) sync_warp();  // publishes the rest of the row to the warp that sends it
        if (eager || best == offer) send(*best, j, columns);
        offer = best_of(receive(j, columns), blocks);
      } else {
        offer = best;
      }
    }

    const int chosen = j + int(~offer->bid.rank);
    exchanges += chosen != j;
    const FullPack<T> head = offer->packs[0];
    const Divisor<T> pivot(head.at[S]);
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
      if (S == width - 1) board.stage.pack(row(i), first) = pack_of(i, 0);
    }
    if (!eager && !Clustered) sync_block();  // publishes the rest of the row
    constexpr int shift = S == width - 1 ? width : 0;
    const int reach = idle ? 0 : columns;
#pragma unroll
    for (int c = width; c < CN; c += width) {
      if (c % chunk == 0 && c >= reach) break;
      const FullPack<T> pack = offer->packs[c / width];
#pragma unroll
      for (int i = 0; i < RM; ++i) {
#pragma unroll
        for (int e = 0; e < width; ++e) {
          at[i][c + e - shift] = multiply_add(factor[i], pack.at[e], at[i][c + e]);
        }
      }
    }
  }

  DEVICE Offer* best_of(Offer* offers, int count) const {
    const int lane = member % 32;
    const Bid<T> bid = offers[lane & (count - 1)].bid;
    const Bid<T> once{lane < count ? bid.size : 0, lane < count ? bid.rank : 0};
    return offers + (highest_bit(once.template winners<32>()) & (count - 1));
  }

  MEMBER int parcels(int columns) { return 1 + (columns + width - 1) / width; }

  // Sends this block's best offer to every block of the cluster.
  DEVICE void send(const Offer& best, int j, int columns) const {
    Parcel* const slot = reinterpret_cast<Parcel*>(&inbox->offers[j & 1][block]);
#pragma unroll
    for (int first = 0; first <= CN / width; first += 32) {
      const int e = first + member % 32;
      if (e >= parcels(columns)) break;
      const Parcel parcel = reinterpret_cast<const Parcel*>(&best)[e];
#pragma unroll
      for (int p = 0; p < kMostClusterBlocks; p += eager ? warps : 1) {
        const int peer = eager ? p + member / 32 : p;
        if (peer < blocks) send_parcel(slot[e], parcel, inbox->boxes[j & 1], peer);
      }
    }
  }
  DEVICE Offer* receive(int j, int columns) const {
    Mailbox& box = inbox->boxes[j & 1];
    if (member == 0) expect_mail(box, blocks * parcels(columns) * sizeof(Parcel));
    await_mail(box, j >> 1 & 1);
    return inbox->offers[j & 1];
  }
};
