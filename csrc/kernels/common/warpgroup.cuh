// What sm_90a adds to device.cuh: four neighbouring warps, a warpgroup, multiply asynchronously.
// The tests replace this file too.
#ifndef DIFFQR_WARPGROUP_CUH
#define DIFFQR_WARPGROUP_CUH
#include "device.cuh"

// A shuffle keeps the compiler from working a value out again, from slow special registers,
// wherever it is used. One from lane 0 also tells it that the lanes agree.
DEVICE unsigned held_thread_index() { return __shfl_xor_sync(~0u, threadIdx.x, 0); }
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
template <typename Shared>
DEVICE Shared& held_shared(Shared& shared) {
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(&shared), 0)));
}

// Keeps the compiler from moving the work that makes `x` past this point.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// A barrier for `threads` of a block, whole warps. The block's own has the number 0.
DEVICE void sync_some(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A barrier in shared memory that some threads arrive at and others wait for, in rounds.
struct Signal {
  unsigned long long state;
};
DEVICE void open_signal(Signal& signal, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&signal)),
               "r"(arrivals)
               : "memory");
}
DEVICE void arrive(Signal& signal) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&signal))
               : "memory");
}
// An arrival that happens when this thread's copies have landed.
DEVICE void arrive_after_copies(Signal& signal) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&signal))
               : "memory");
}
// The round before the first, whose parity is 1, counts as complete.
DEVICE void await_signal(Signal& signal, int round_parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
      "@!done bra again; }" ::"r"(shared_address(&signal)),
      "r"(round_parity)
      : "memory");
}

// A warpgroup gives up registers to the others of its block, or takes them.
template <int Count>
DEVICE void shed_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Lets the tensor cores see this thread's writes to shared memory, after the next barrier.
DEVICE void expose_to_mmas() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products run between these two, and their registers are not to be touched meanwhile.
DEVICE void open_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <int N>
DEVICE void finish_mmas(float (&d)[N]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < N; ++i) pin(d[i]);
}

#define DIFFQR_EIGHT(d, i)                                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define DIFFQR_THIRTY_TWO(d, i) \
  DIFFQR_EIGHT(d, i), DIFFQR_EIGHT(d, i + 8), DIFFQR_EIGHT(d, i + 16), DIFFQR_EIGHT(d, i + 24)
#define DIFFQR_FIRST_THIRTY_TWO                                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22," \
  "%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DIFFQR_OPERANDS                                                                   \
  "r"(to_bits(a[0])), "r"(to_bits(a[1])), "r"(to_bits(a[2])), "r"(to_bits(a[3])), "l"(b), \
      "n"(int(Add))

// Starts D = A B, or D += A B, for a warpgroup; A is 64 x 8 and B is 8 x 2 N. Each warp holds 16
// rows of A and of each 8 columns of D, as for `mma`. `b` is a descriptor of B in shared memory.
template <bool Add, int N>
DEVICE void start_mma(float (&d)[N], const float (&a)[4], unsigned long long b) {
  static_assert(N == 32 || N == 64, "B must have 64 or 128 columns");
  if constexpr (N == 32) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {" DIFFQR_FIRST_THIRTY_TWO
                 "}, {%32,%33,%34,%35}, %36, %37, 1, 1;"
                 : DIFFQR_THIRTY_TWO(d, 0)
                 : DIFFQR_OPERANDS);
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 {" DIFFQR_FIRST_THIRTY_TWO
        ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,"
        "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1;"
        : DIFFQR_THIRTY_TWO(d, 0), DIFFQR_THIRTY_TWO(d, 32)
        : DIFFQR_OPERANDS);
  }
}

#endif
