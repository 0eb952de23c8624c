// Tensor cores, from sm_80 on. A warp multiplies 16 × 8 words by 8 × 8 words, and adds that to 16 × 8 floats.
// A word holds PACK neighbours along K: one in TF32, or two in bfloat16.
//
// The lanes form 8 groups of 4. With g for LANE_GROUP and t for LANE_PLACE, a lane holds, as (row, column):
//   of the left    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   of the right   (t, g), (t + 4, g)
//   of the sums    (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)

#define LANE_GROUP (LOCAL_ID % 32 / 4)
#define LANE_PLACE (LOCAL_ID % 4)

// Rounds to the nearest.
FUNCTION uint word_of(float first, float second) {
  uint word;
#if PACK == 1
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(first));
#else
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
#endif
  return word;
}

#if PACK == 1
#define MMA "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
#endif

FUNCTION void mma(float& c0, float& c1, float& c2, float& c3, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  asm volatile(MMA "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Starts to copy 16 aligned bytes from global to shared memory. Unless they exist, it reads nothing and writes zeros.
// With `cached` they also stay in the L1 cache, which pays if the group soon copies them again.
template <bool cached = false>
FUNCTION void copy_async(void* to, const void* from, bool exists) {
  const uint address = __cvta_generic_to_shared(to), bytes = exists ? 16 : 0;
  if (cached)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(bytes) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(bytes) : "memory");
}

// Closes a batch of this thread's copies, which may be empty.
FUNCTION void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of this thread's batches but the latest `pending`. Other threads see them after a barrier.
template <int pending>
FUNCTION void wait_for_copies() { asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory"); }

// A warp loads four matrices of 8 rows of 16 bytes from shared memory. Lane 8i + r gives the address of row r of
// matrix i, and in words[i] each lane gets word t of row g.
FUNCTION void load_matrices(uint words[4], const void* row) {
  const uint address = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// The same for entries of 16 bits, but a lane gets entry g of the rows 2t and 2t + 1.
FUNCTION void load_matrices_transposed(uint words[4], const void* row) {
  const uint address = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}
