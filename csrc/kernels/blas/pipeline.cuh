// The product of product.cuh in float32, for sm_90a. A block makes one 128 x BN tile of D after
// another. Its four warpgroups follow each other around a ring of stages:
//
// - the copier fills a stage with 32 terms of A and B or, at the end of a tile, 64 columns of C;
// - the splitter replaces B by its parts;
// - two workers take 64 rows each. They split A in registers, multiply, and write D.
//
// The tensor cores truncate their sums, so they add only `Terms` terms before a rounded addition.
// DepthA and DepthB say whether k is the operand's fastest axis; a wrong guess only costs time.
// Needs pieces that split k alone, k < 2^31, and BN = 128 for a `triangle`.
#pragma once
#include "../common/warpgroup.cuh"
#include "product.cuh"
#include "slab.cuh"

template <int BN, int Terms, int Stages, bool DepthA, bool DepthB>
struct Pipeline {
  static constexpr int BM = 128, BK = 32, group = 128, threads = 4 * group, min_blocks = 1;
  using SlabA = SwizzledSlab<BM, DepthA>;
  using SlabB = SwizzledSlab<BN, DepthB>;
  using Tile = ProductTile<float, BM, BN>;
  using Four = Pack<float, 4>;

  struct Args {
    Product<float> product;
    Index tiles, count, blocks;  // the tiles that are wanted of one D, and of all
  };
  // One part of B as the tensor cores read it: fours of terms, for each slot of a column.
  //
  // The order of a sum's terms is free, and so is that of the rows and columns. They are dealt such
  // that lane 4 g + t of a worker has rows 2 g and 2 g + 1 of each 16, and of each 16 terms or
  // columns the four from 4 t on. Those move as one.
  using Part = Four[BK / 4][BN];
  union Stage {
    struct {
      SlabA a;
      union {
        SlabB b;
        Part parts[2];  // high and low
      };
    } factors;
    SwizzledSlab<BM, true> c_by_rows[2];
    SwizzledSlab<BM, false> c_by_columns[2];
    DEVICE auto* c(Constant<true>) { return c_by_rows; }
    DEVICE auto* c(Constant<false>) { return c_by_columns; }
  };
  struct Shared {
    Stage stages[Stages];
    Signal copied[Stages], ready[Stages], vacant[Stages];
  };

  // A place in the ring.
  struct Cursor {
    int stage = 0, parity = 0;
    DEVICE void advance() {
      if (++stage == Stages) stage = 0, parity ^= 1;
    }
  };

  MEMBER Tile locate(const Args& args, unsigned index) {
    const Product<float>& whole = args.product;
    const bool upper = whole.triangle < 0;  // which is walked as its transpose
    const unsigned problem = index / unsigned(args.tiles);
    const unsigned across = upper ? whole.row_tiles : whole.column_tiles;
    unsigned rest = index - problem * unsigned(args.tiles), row = 0, height = 1;
    if (whole.triangle) {
#pragma unroll 1
      while (row + 1 < across && rest > row) rest -= ++row;
    } else if (across > 16) {
      // Tiles that run together form a block of 8 rows, and so share more of the L2.
      row = rest / (8 * across) * 8, rest -= row * across;
      height = lesser<unsigned>(8, whole.row_tiles - row);
    }
    const unsigned step = rest / height, column = step % across;
    row += rest % height + step / across;
    return {whole, problem, upper ? column : row, upper ? row : column};
  }

  // If there is a C, calls f with a constant that says whether it lies by rows.
  template <typename F>
  MEMBER void with_c(const Args& args, F&& f) {
    const View<float>& c = args.product.c;
    if (c) c.row == 1 || c.row == -1 ? f(Constant<false>()) : f(Constant<true>());
  }

  MEMBER void copy(const Args& args, Shared& shared) {
    Cursor cursor;
    const auto fill = [&](auto&& fetch) {
      await_signal(shared.vacant[cursor.stage], !cursor.parity);
      fetch(shared.stages[cursor.stage]);
      arrive_after_copies(shared.copied[cursor.stage]);
      cursor.advance();
    };
    for (unsigned index = block_index(); index < args.count; index += args.blocks) {
      const Tile tile = locate(args, index);
      SlabReader<SlabA, group> a(tile.a(), tile.m);
      SlabReader<SlabB, group> b(tile.b().transposed(), tile.n);
#pragma unroll 1
      for (int left = tile.depth; left > 0; left -= BK) {
        fill([&](Stage& stage) {
          a.fetch(stage.factors.a, lesser(left, BK)), b.fetch(stage.factors.b, lesser(left, BK));
        });
      }
      with_c(args, [&](auto by_rows) {
        SlabReader<SwizzledSlab<BM, decltype(by_rows)::value>, group> c(tile.c(), tile.m);
#pragma unroll 1
        for (int first = 0; first < BN; first += 2 * BK) {
          fill([&](Stage& stage) {
#pragma unroll 1
            for (int i = 0; i < 2; ++i)
              c.fetch(stage.c(by_rows)[i], covered(tile.n - first - i * BK, BK));
          });
        }
      });
    }
    commit_copies(), await_copies<0>();
  }

  // A thread takes 16 or 32 terms of one column.
  MEMBER void split_b(SlabB& b, Part (&parts)[2], unsigned member) {
    constexpr int share = BK / 4 * BN / group;
    // Slot 8 h + 2 t + e of each 16 is column 4 t + 2 h + e. Eight neighbouring threads differ in
    // both modulo 8, and so in their banks.
    const unsigned t = member / 2 % 4, h = (member / 8 ^ t / 2) % 2, base = member % BN & ~14;
    const unsigned column = base + 4 * t + 2 * h, slot = base + 8 * h + 2 * t;
    const unsigned first = member / BN * share;
    Four high[share], low[share];
#pragma unroll
    for (int q = 0; q < share; ++q) {
      const Four x = b.four(column, 4 * (first + q));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        split(x.at[e], high[q / 4 * 4 + e].at[q % 4], low[q / 4 * 4 + e].at[q % 4]);
      }
    }
    sync_some(1, group);  // the slab has been read
#pragma unroll
    for (int q = 0; q < share; ++q)
      parts[0][first + q][slot] = high[q], parts[1][first + q][slot] = low[q];
    expose_to_mmas();
  }

  MEMBER void prepare(const Args& args, Shared& shared) {
    Cursor cursor;
    for (unsigned index = block_index(); index < args.count; index += args.blocks) {
      const int end = args.product.c ? -BN / 2 : 0;  // C passes as it is
#pragma unroll 1
      for (int left = locate(args, index).depth; left > end; left -= BK, cursor.advance()) {
        auto& factors = shared.stages[cursor.stage].factors;
        await_signal(shared.copied[cursor.stage], cursor.parity);
        if (left > 0) split_b(factors.b, factors.parts, thread_index() % unsigned(group));
        arrive(shared.ready[cursor.stage]);
      }
    }
  }

  // sum += A B for one stage.
  MEMBER void multiply(float (&sum)[BN / 2], SlabA& slab, const Part (&parts)[2], unsigned row,
                       unsigned column) {
    Four a[2][2];
#pragma unroll
    for (int h = 0; h < 2; ++h) slab.two_fours(row, column + 16 * h, a[h][0], a[h][1]);
    // A descriptor's fields count 16 bytes: the address, the step from four terms to the next four,
    // and that from eight columns to the next eight.
    const unsigned long long descriptor = shared_address(parts) / 16 | BN << 16 | 8ull << 32;
    constexpr int steps = Terms / 8;
#pragma unroll
    for (int first = 0; first < BK / 8; first += steps) {
      float high[steps][4], low[steps][4], partial[BN / 2];
#pragma unroll
      for (int e = 0; e < 4 * steps; ++e) {
        const int s = first + e / 4;
        split(a[s / 2][e % 2].at[s % 2 * 2 + e / 2 % 2], high[e / 4][e % 4], low[e / 4][e % 4]);
        pin(high[e / 4][e % 4]), pin(low[e / 4][e % 4]);
      }
      const auto b = [&](int part, int s) {
        return descriptor + (part * BK / 4 + 2 * (first + s)) * BN;
      };
      // The small products come first, while truncation has little to take.
      open_mmas();
#pragma unroll
      for (int s = 0; s < steps; ++s) {
        s ? start_mma<true>(partial, low[s], b(0, s)) : start_mma<false>(partial, low[s], b(0, s));
        start_mma<true>(partial, high[s], b(1, s));
      }
#pragma unroll
      for (int s = 0; s < steps; ++s) start_mma<true>(partial, high[s], b(0, s));
      finish_mmas(partial);  // meanwhile the other worker has the tensor cores
#pragma unroll
      for (int e = 0; e < BN / 2; ++e) sum[e] += partial[e], pin(sum[e]);
    }
  }

  MEMBER void work(const Args& args, Shared& shared, int worker) {
    const unsigned member = held_thread_index() % (2 * group);
    const unsigned row = member / 4 * 2, column = member % 4 * 4;
    Cursor cursor;
    const auto take = [&](auto&& use) {
      await_signal(shared.ready[cursor.stage], cursor.parity);
      use(shared.stages[cursor.stage]);
      arrive(shared.vacant[cursor.stage]);
      cursor.advance();
    };
    for (unsigned index = block_index(); index < args.count; index += args.blocks) {
      const Tile tile = locate(args, index);
      const bool idle = worker * BM / 2 >= tile.m;
      float sum[BN / 2] = {};
#pragma unroll 1
      for (int left = tile.depth; left > 0; left -= BK) {
        take([&](Stage& stage) {
          if (!idle) multiply(sum, stage.factors.a, stage.factors.parts, row, column);
        });
      }
      Results<float, 2, 1, BN / 16, 4> results(row, column);
      results.add(args.product,
                  [&](int i, int j, int e) { return sum[8 * j + e / 2 * 4 + 2 * i + e % 2]; });
      with_c(args, [&](auto by_rows) {
#pragma unroll
        for (int first = 0; first < BN / 16; first += 4) {
          take([&](Stage& stage) {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
              Four c[2];
              stage.c(by_rows)[j / 2].two_fours(row, column + j % 2 * 16, c[0], c[1]);
#pragma unroll
              for (int e = 0; e < 8; ++e) results.at(e / 4, first + j, e % 4) += c[e / 4].at[e % 4];
            }
          });
        }
      });
      results.mend(tile);
      results.store(tile);
    }
  }

  MEMBER void run(const Args& args, Shared& memory) {
    Shared& shared = held_shared(memory);
    if (thread_index() < Stages) {
      open_signal(shared.copied[thread_index()], group);
      open_signal(shared.ready[thread_index()], group);
      open_signal(shared.vacant[thread_index()], 2 * group);
    }
    sync_block();  // publishes the signals
    // Each starts with 128 registers a thread. Their shares were tuned on an H200.
    const int role = warpgroup_index();
    if (role == 0) {
      shed_registers<64>();
      copy(args, shared);
    } else if (role == 1) {
      shed_registers<80>();
      prepare(args, shared);
    } else {
      claim_registers<184>();
      work(args, shared, role - 2);
    }
  }
};
