// The R of a triangle with a few rows under it. One block a matrix, one thread a column.
//
// In    r      (n, n), read on and above the diagonal
//       u      (p, n), p <= P
// Out   out    (n, n), with its zeros; may alias r
//       saved  (n, P + 2), scratch; needed if n > Threads
//
// Reflector j mixes row j of R with the p new rows alone. A thread keeps its column of those in
// registers while R streams past, so the work is 2 p n^2 and R is read once. Columns go in bands
// of `Threads`; a band first takes the reflectors that earlier bands saved.
#pragma once
#include "../common/candidate.cuh"
#include "householder.cuh"

template <typename T, int P, int Threads>
struct AddRows {
  using R = Real<T>;
  static constexpr int threads = Threads, min_blocks = 1;
  static constexpr int ahead = 4;  // rows of R that are loaded together, a round before their use
  static_assert(Threads % ahead == 0, "a round must stay in one band");

  struct Args {
    View<T> r, u, out, saved;
    Index n, p, positive;
  };
  // The tail of v, then tau, then the sign of the finished row.
  struct Step {
    T at[P + 2];
  };
  struct Shared {
    Step steps[2];  // they alternate, so one barrier a step keeps readers from the next writer
  };

  // Makes the reflector of (alpha, tail), and returns the new pivot.
  MEMBER R make(Step& step, T alpha, const T (&tail)[P], bool positive) {
    R largest = largest_part(alpha), squares = 0;
#pragma unroll
    for (int i = 0; i < P; ++i) largest = fmax(largest, largest_part(tail[i]));
    const int e = scaling_exponent(largest, Reflector<T>::headroom);
    const R scale = power_of_two<R>(e);
#pragma unroll
    for (int i = 0; i < P; ++i) squares = add_square(tail[i] * scale, squares);
    const Reflector<T> h(alpha * scale, squares);
    const R sign = positive && h.beta < 0 ? -1 : 1;
#pragma unroll
    for (int i = 0; i < P; ++i) step.at[i] = tail[i] * scale * h.inverse;
    step.at[P] = h.tau, step.at[P + 1] = T(sign);
    return sign * h.beta * power_of_two<R>(-e);
  }

  // Reflects (head, tail), and returns the new head.
  MEMBER T reflect(const T* step, T head, T (&tail)[P]) {
    T weight = head;
#pragma unroll
    for (int i = 0; i < P; ++i) weight = multiply_add(conj(step[i]), tail[i], weight);
    weight = conj(step[P]) * weight;
#pragma unroll
    for (int i = 0; i < P; ++i) tail[i] = multiply_add(step[i], -weight, tail[i]);
    return (head - weight) * real(step[P + 1]);
  }

  MEMBER void run(const Args& args, Shared& shared) {
    const Index b = block_index();
    const View<T> r = args.r.matrix(b), out = args.out.matrix(b), saved = args.saved.matrix(b);
    const int n = args.n;
    for (int band = 0; band < n; band += Threads) {
      const int column = band + thread_index(), end = lesser(n, band + Threads);
      const bool inside = column < n;
      T tail[P], next[ahead];
#pragma unroll
      for (int i = 0; i < P; ++i) {
        tail[i] = inside && i < args.p ? args.u.matrix(b).read(i, column) : T(0);
      }
      const auto load = [&](int first) {
#pragma unroll
        for (int i = 0; i < ahead; ++i) {
          read_if(inside && first + i <= column, &r.at(first + i, column), next[i]);
        }
      };
      load(0);
#pragma unroll 1
      for (int first = 0; first < end; first += ahead) {
        T heads[ahead];
#pragma unroll
        for (int i = 0; i < ahead; ++i) heads[i] = r.conjugated ? conj(next[i]) : next[i];
        load(first + ahead);
#pragma unroll
        for (int i = 0; i < ahead; ++i) {
          const int j = first + i;
          T result = T(0);
          if (first < band) {
            result = reflect(&saved.at(j, 0), heads[i], tail);
          } else if (j < end) {
            Step& step = shared.steps[i % 2];
            if (j == column) result = T(make(step, heads[i], tail, args.positive));
            sync_block();  // publishes the step
            if (j < column) result = reflect(step.at, heads[i], tail);
            if (end < n && thread_index() < P + 2) {
              saved.at(j, thread_index()) = step.at[thread_index()];
            }
          }
          write_if(inside && j < end, &out.at(j, column), result);
        }
      }
      for (int j = end; j < n; ++j) out.at(j, column) = T(0);
      sync_block();  // publishes the saved steps
    }
  }
};
