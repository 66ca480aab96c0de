// Runs a kernel's threads as fibers, one cluster at a time, or a whole grid that asks for it.
//
// It is as unhelpful as the hardware may be: shared memory starts as NaN, asynchronous copies and
// products land as late as allowed, and a warp runs on alone until it must wait for another. Warps
// start in alternating order, so a missing barrier shows as a wrong result.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#define EMULATOR_RUNTIME
#include "device.h"

namespace {

constexpr size_t kStackBytes = 128 << 10;

struct Barrier {
  unsigned arrived = 0, round = 0;
};
struct Copy {
  void* to;
  char bytes[16];
  int size;
};
// A lane's share of a warpgroup's product.
struct Product {
  float* d;
  int count;
  float a[2][8];
  uint64_t b;
  bool add;
};
struct Warp {
  Barrier barrier;
  double lanes[2][32][6];  // what each lane last gave to an exchange
};
struct Block {
  Barrier barriers[16];
  std::vector<Warp> warps;
  std::map<const Signal*, std::vector<Copy>> signalled;  // copies that land when it is awaited
  std::unique_ptr<char, decltype(&free)> shared{nullptr, free};
};
struct Fiber {
  jmp_buf place;
  std::unique_ptr<char[]> stack;
  Block* block;
  unsigned thread, index;
  bool done;
  const Barrier* barrier = nullptr;  // at which it waits, and in which round
  unsigned round;
  bool can_run() const { return !done && !(barrier && barrier->round == round); }
  std::deque<std::vector<Copy>> copies;  // the last group is still open
  std::vector<Product> products;
  Warp& warp() { return block->warps[thread / 32]; }
};

std::mutex one_launch;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Block> blocks;
Barrier cluster_barrier;
Fiber* current;
jmp_buf scheduler;
uint64_t progress, launches;
emulator::Grid grid;
void (*body)(const void*, void*);
const void* arguments;

[[noreturn]] void fail(const char* fault) {
  std::fprintf(stderr, "emulator: %s\n", fault);
  std::abort();
}

void yield() {
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}
void resume(Fiber& fiber) {
  current = &fiber;
  if (!_setjmp(scheduler)) _longjmp(fiber.place, 1);
}

void fiber_main() {
  for (;;) {
    yield();
    body(arguments, current->block->shared.get());
    current->done = true;
    ++progress;
  }
}

void add_fiber() {
  current = fibers.emplace_back(new Fiber).get();
  current->stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void wait(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  ++progress;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  if (barrier.round != round) return;
  current->barrier = &barrier, current->round = round;
  yield();
  current->barrier = nullptr;
}

// Gives values to the warp, and returns every lane's.
template <typename... R>
const double (*exchange(R... values))[6] {
  Warp& warp = current->warp();
  auto& lanes = warp.lanes[warp.barrier.round & 1];
  int i = 0;
  ((lanes[current->thread % 32][i++] = values), ...);
  wait(warp.barrier, 32);
  return lanes;
}

void run_cluster(unsigned first_block, bool reversed) {
  const unsigned count = grid.cluster * grid.threads, warps = count / 32;
  for (Block& block : blocks) std::memset(block.shared.get(), 0xff, grid.shared_bytes);
  for (unsigned i = 0; i < count; ++i) {
    Fiber& fiber = *fibers[i];
    fiber.block = &blocks[i / grid.threads];
    fiber.thread = i % grid.threads, fiber.index = first_block + i / grid.threads;
    fiber.done = false;
    fiber.copies.assign(1, {});
  }
  for (unsigned left = count; left > 0;) {
    const uint64_t at_start = progress;
    for (unsigned w = 0; w < warps; ++w) {
      const unsigned first = 32 * (reversed ? warps - 1 - w : w);
      for (uint64_t seen = ~progress; seen != progress;) {
        seen = progress;
        for (unsigned i = first; i < first + 32; ++i) {
          if (!fibers[i]->can_run()) continue;
          resume(*fibers[i]);
          left -= fibers[i]->done;
        }
      }
    }
    if (progress == at_start) fail("threads wait for each other for ever");
  }
}

float to_tf32(float x) { return from_bits(to_bits(x) & 0xffffe000u); }
float truncate(double x) {
  const float rounded = x;
  return from_bits(to_bits(rounded) - (std::isfinite(rounded) & std::fabs(rounded) > std::fabs(x)));
}

// Adds this lane's part of a 16 x 8 product.
void add_product(const double (*lanes)[6], double (&sums)[4]) {
  const auto a = lanes + current->thread % 32 / 4 * 4, b = lanes + current->thread % 4 * 8;
#pragma GCC unroll 32
  for (int term = 0; term < 32; ++term) {
    const int k = term / 4, i = term % 4;
    sums[i] = std::fma(a[k % 4][i / 2 + k / 4 * 2], b[i % 2 * 4 + k % 4][4 + k / 4], sums[i]);
  }
}

// An H100 cuts the terms of a sum to 25 bits under the largest one's exponent, which for a product
// is the sum of its factors'. Then it cuts the sum.
float aligned_sum(const float (&a)[8], const float (&b)[8], float c) {
  const auto exponent = [](float x) { return std::max<int>(to_bits(x) >> 23 & 255, 1) - 127; };
  double terms[9] = {c}, sum = c;
  int top = c ? exponent(c) : -300;
  for (int k = 0; k < 8; ++k) {
    sum += terms[k + 1] = double(a[k]) * b[k];
    if (terms[k + 1]) top = std::max(top, exponent(a[k]) + exponent(b[k]));
  }
  if (!std::isfinite(sum)) return sum;
  const double units = from_bits((1023ull + 25 - top) << 52);
  sum = 0;
  for (double term : terms) sum += std::trunc(term * units);
  return truncate(sum / units);
}

// Reads B as the PTX ISA describes it, for the depth as the fastest axis and no swizzling.
void finish(const Product& p) {
  const auto field = [&](int bit) { return (p.b >> bit & 0x3fff) * 16; };
  if (p.b & ~0x3fff3fff3fffull) fail("a descriptor has bits that are not emulated");
  for (int i = 0; i < p.count; ++i) {
    const int column = i / 4 * 8 + current->thread % 4 * 2 + i % 2;
    const char* from = current->block->shared.get() + field(0) + column / 8 * field(32);
    float b[8];
    for (int k : {0, 1}) std::memcpy(b + 4 * k, from + column % 8 * 16 + k * field(16), 16);
    for (float& x : b) x = to_tf32(x);
    p.d[i] = aligned_sum(p.a[i / 2 % 2], b, p.add ? p.d[i] : 0);
  }
}

void land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.bytes, copy.size);
  copies.clear();
}

void settle(Mailbox& box) {
  if (box.expecting && box.missing == 0) box = {0, 0, short(!box.parity)};
  ++progress;
}

}  // namespace

void emulator::launch(void (*kernel)(const void*, void*), const void* args, const Grid& shape) {
  const std::lock_guard<std::mutex> lock(one_launch);
  std::fenv_t callers;  // XLA's threads flush subnormals, which a GPU does not
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  body = kernel, arguments = args, grid = shape;
  if (grid.cluster == 0) grid.cluster = grid.blocks;
  if (grid.threads % 32 || grid.blocks % grid.cluster) fail("the grid is ragged");
  while (fibers.size() < grid.cluster * grid.threads) add_fiber();
  blocks.clear();
  blocks.resize(grid.cluster);
  for (Block& block : blocks) {
    block.warps.resize(grid.threads / 32);
    block.shared.reset(static_cast<char*>(aligned_alloc(128, grid.shared_bytes / 128 * 128 + 128)));
  }
  for (unsigned first = 0; first < grid.blocks; first += grid.cluster) {
    run_cluster(first, ++launches & 1);
  }
  std::fesetenv(&callers);
}

void emulator::start_copy(void* to, const void* from, int valid, int bytes) {
  if ((uintptr_t(to) | uintptr_t(from)) % bytes) fail("an asynchronous copy is misaligned");
  Copy copy{to, {}, bytes};
  std::memcpy(copy.bytes, from, valid);
  std::memset(to, 0xff, bytes);
  current->copies.back().push_back(copy);
}
void commit_copies() { current->copies.emplace_back(); }
void emulator::finish_copies(int pending) {
  for (auto& groups = current->copies; int(groups.size()) > pending + 1; groups.pop_front()) {
    land(groups.front());
  }
}

void* emulator::in_block(void* shared, int rank) {
  return blocks.at(rank).shared.get() + (static_cast<char*>(shared) - current->block->shared.get());
}

int thread_index() { return current->thread; }
unsigned block_index() { return current->index; }
void sync_warp() { wait(current->warp().barrier, 32); }
void sync_some(int number, int threads) { wait(current->block->barriers[number], threads); }
void sync_block() { sync_some(0, grid.threads); }
void sync_cluster() { wait(cluster_barrier, grid.cluster * grid.threads); }

double shuffle_real(double x, int lane, int width) {
  const int source = (current->thread % 32 & -width) | (lane & (width - 1));
  return exchange(x)[source][0];
}
float shuffle_real(float x, int lane, int width) { return shuffle_real(double(x), lane, width); }
unsigned lanes_where(bool x) {
  const auto lanes = exchange(x);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(lanes[lane][0]) << lane;
  return bits;
}
unsigned greatest_in_warp(unsigned x) {
  const auto lanes = exchange(x);
  for (int lane = 0; lane < 32; ++lane) x = std::fmax(x, lanes[lane][0]);
  return x;
}

void mma(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  const auto lanes = exchange(to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3]),
                              to_tf32(b[0]), to_tf32(b[1]));
  double sums[4] = {d[0], d[1], d[2], d[3]};
  add_product(lanes, sums);
  for (int i = 0; i < 4; ++i) d[i] = truncate(sums[i]);
}
void mma(double (&d)[4], const double (&a)[4], const double (&b)[2]) {
  add_product(exchange(a[0], a[1], a[2], a[3], b[0], b[1]), d);
}

void post_letter(Letter* to, unsigned x, unsigned y, unsigned stamp) {
  *to = {x, y, stamp};
  ++progress;
}
bool collect_letter(const Letter* from, unsigned& x, unsigned& y, unsigned stamp) {
  if (from->stamp != stamp) yield();
  x = from->x, y = from->y;
  return from->stamp == stamp;
}

unsigned shared_address(const void* p) {
  return static_cast<const char*>(p) - current->block->shared.get();
}

void emulator::start_product(float* d, int count, const float (&a)[4], unsigned long long b,
                             bool add) {
  const auto lanes = exchange(to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3]));
  Product product{d, count, {}, b, add};
  for (int i = 0; i < 16; ++i) {
    product.a[i / 8][i % 8] = lanes[current->thread % 32 / 4 * 4 + i % 4][i / 8 + i / 4 % 2 * 2];
  }
  if (!add) std::fill_n(d, count, NAN);
  current->products.push_back(product);
}
void emulator::finish_products() {
  for (const Product& product : current->products) finish(product);
  current->products.clear();
}

void open_signal(Signal& signal, int arrivals) { signal = {short(arrivals), short(arrivals)}; }
void arrive(Signal& signal) {
  if (--signal.missing == 0) signal.missing = signal.arrivals, signal.parity ^= 1;
  ++progress;
}
void arrive_after_copies(Signal& signal) {
  for (auto& group : current->copies) {
    for (const Copy& copy : group) current->block->signalled[&signal].push_back(copy);
    group.clear();
  }
  arrive(signal);
}
void await_signal(Signal& signal, int round_parity) {
  while (signal.parity == round_parity) yield();
  land(current->block->signalled[&signal]);
  ++progress;
}

void open_mailbox(Mailbox& box) { box = {}; }
void expect_mail(Mailbox& box, int bytes) {
  box.missing += bytes, box.expecting = 1;
  settle(box);
}
void deliver(Mailbox& box, int bytes) {
  box.missing -= bytes;
  settle(box);
}
void await_mail(Mailbox& box, int round_parity) {
  while (box.parity == round_parity) yield();
  ++progress;
}
