// Stands in for device.cuh and warpgroup.cuh of csrc/kernels/common, so that a host compiler can
// build the real kernels. Threads are fibers; runtime.cc schedules them.
#ifndef DIFFQR_DEVICE_CUH
#define DIFFQR_DEVICE_CUH
#define DIFFQR_WARPGROUP_CUH

#define DEVICE inline
#define MEMBER static inline

namespace emulator {
struct Grid {
  unsigned blocks, threads, shared_bytes, cluster;
};
void launch(void (*body)(const void*, void*), const void* arguments, const Grid& grid);
void start_copy(void* to, const void* from, int valid, int bytes);
void finish_copies(int pending);
void* in_block(void* shared, int rank);
void start_product(float* d, int count, const float (&a)[4], unsigned long long b, bool add);
void finish_products();
}  // namespace emulator

#define DIFFQR_ENTRY(name, Kernel)                                                     \
  extern "C" __attribute__((visibility("default"))) void name(const void* arguments,   \
                                                              const void* grid, int) { \
    const auto condition = static_cast<const int* const*>(arguments);                  \
    if (*condition && !**condition) return;                                            \
    emulator::launch(                                                                  \
        [](const void* args, void* shared) {                                           \
          Kernel::run(*static_cast<const Kernel::Args*>(args),                         \
                      *static_cast<Kernel::Shared*>(shared));                          \
        },                                                                             \
        condition + 1, *static_cast<const emulator::Grid*>(grid));                     \
  }

#ifndef EMULATOR_RUNTIME  // which has the standard library's
#define FUNCTION(name, parameters, ...)                                            \
  inline float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); } \
  inline double name parameters(double) { return __builtin_##name(__VA_ARGS__); }
#define ONE(R) (R a)
#define TWO(R) (R a, R b)
#define THREE(R) (R a, R b, R c)
FUNCTION(fabs, ONE, a)
FUNCTION(log, ONE, a)
FUNCTION(fmax, TWO, a, b)
FUNCTION(fmin, TWO, a, b)
FUNCTION(hypot, TWO, a, b)
FUNCTION(copysign, TWO, a, b)
FUNCTION(fma, THREE, a, b, c)
#define memcpy __builtin_memcpy
#endif

int thread_index();
unsigned block_index();
void sync_warp();
void sync_block();
void sync_cluster();

float shuffle_real(float x, int lane, int width);
double shuffle_real(double x, int lane, int width);
inline unsigned shuffle_real(unsigned x, int lane, int width) {
  return shuffle_real(double(x), lane, width);
}
unsigned lanes_where(bool x);
inline int count_bits(unsigned x) { return __builtin_popcount(x); }
inline int highest_bit(unsigned x) { return 31 - __builtin_clz(x); }
unsigned greatest_in_warp(unsigned x);
template <typename R>
R shuffle_xor_real(R x, int mask) {
  return shuffle_real(x, thread_index() ^ mask, 32);
}

inline unsigned to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned long long to_bits(double x) { return __builtin_bit_cast(unsigned long long, x); }
inline float from_bits(unsigned x) { return __builtin_bit_cast(float, x); }
inline double from_bits(unsigned long long x) { return __builtin_bit_cast(double, x); }

// As rough as the hardware's may be.
template <typename R>
R guess_reciprocal(R x) {
  return (1 - R(0x1p-20)) / x;
}
template <typename R>
R guess_inverse_root(R x) {
  return (1 + R(0x1p-20)) / R(__builtin_sqrt(x));
}

template <typename... R>
void load_if(bool wanted, const void* from, R&... x) {
  int i = 0;
  ((x = wanted ? static_cast<const R*>(from)[i++] : 0), ...);
}
template <typename... R>
void store_if(bool wanted, void* to, R... x) {
  int i = 0;
  if (wanted) ((static_cast<R*>(to)[i++] = x), ...);
}

// Blocks run one after another, so a wait for a later one would not end.
template <typename Word>
Word load_afresh(const Word* from) {
  return *from;
}
template <typename Word>
void store_visibly(Word* to, Word x) {
  *to = x;
}
inline unsigned take_ticket(unsigned* counter) { return (*counter)++; }
inline void fence() {}

struct alignas(16) Letter {
  unsigned x, y, stamp;
};
void post_letter(Letter* to, unsigned x, unsigned y, unsigned stamp);
bool collect_letter(const Letter* from, unsigned& x, unsigned& y, unsigned stamp);

inline void prefetch(const void* p) { (void)*static_cast<const volatile char*>(p); }

template <int Bytes>
void copy_async(void* to, const void* from, int valid) {
  emulator::start_copy(to, from, valid, Bytes);
}
void commit_copies();
template <int Pending>
void await_copies() {
  emulator::finish_copies(Pending);
}

void mma(float (&d)[4], const float (&a)[4], const float (&b)[2]);
void mma(double (&d)[4], const double (&a)[4], const double (&b)[2]);

unsigned shared_address(const void* p);
inline unsigned held_thread_index() { return thread_index(); }
inline int warpgroup_index() { return thread_index() / 128; }
template <typename Shared>
Shared& held_shared(Shared& shared) {
  return shared;
}
inline void pin(float&) {}
void sync_some(int number, int threads);

struct Signal {
  short arrivals, missing, parity, unused;
};
void open_signal(Signal& signal, int arrivals);
void arrive(Signal& signal);
void arrive_after_copies(Signal& signal);
void await_signal(Signal& signal, int round_parity);

template <int Count>
void shed_registers() {}
template <int Count>
void claim_registers() {}
inline void expose_to_mmas() {}
inline void open_mmas() {}
template <int N>
void finish_mmas(float (&)[N]) {
  emulator::finish_products();
}
template <bool Add, int N>
void start_mma(float (&d)[N], const float (&a)[4], unsigned long long b) {
  emulator::start_product(d, N, a, b, Add);
}

struct Mailbox {
  int missing;
  short expecting, parity;
};
void open_mailbox(Mailbox& box);
void expect_mail(Mailbox& box, int bytes);
void await_mail(Mailbox& box, int round_parity);
void deliver(Mailbox& box, int bytes);
template <typename R>
void send_real(R& to, R x, Mailbox& box, int rank) {
  *static_cast<R*>(emulator::in_block(&to, rank)) = x;
  deliver(*static_cast<Mailbox*>(emulator::in_block(&box, rank)), sizeof x);
}
struct alignas(16) Parcel {
  unsigned words[4];
};
inline void send_parcel(Parcel& to, Parcel x, Mailbox& box, int rank) {
  send_real(to, x, box, rank);
}

#endif
