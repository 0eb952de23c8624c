// How an operand of gpu/tensor_tiles.cuh gets from global memory, through shared memory, into fragments.
//
// A slice lies in shared memory as its operand lies in global memory: in lines along K, or in lines along the outer
// axis, which is the left side's rows or the right side's columns. Lines consist of chunks of 16 bytes. Where the
// operand has such chunks already, cp.async copies them, STAGES - 1 slices ahead. Otherwise a thread gathers and
// rounds the next slice's chunks in its registers. A strip is 8 rows or columns: two of them make a fragment.

#include "gpu/operands.cl"
#include "gpu/wide_moves.cl"
#include "mma.cl"

// The compiler would take the arithmetic behind this number apart, and do some of it again in each pass of a loop.
FUNCTION uint opaque(uint number) {
  asm("" : "+r"(number));
  return number;
}

template <bool is_left>
struct Slices {
  static constexpr bool along_k = is_left ? LEFT_ALONG_K : RIGHT_ALONG_K;
  static constexpr int run = is_left ? LEFT_RUN : RIGHT_RUN, outers = is_left ? ROWS : FILTERS;
  static constexpr int of_block = is_left ? BLOCK_ROWS : BLOCK_COLUMNS, of_warp = is_left ? TILE_ROWS : TILE_COLUMNS;
  static constexpr bool is_copied = is_left ? LEFT_COPIED : RIGHT_COPIED;
  static constexpr bool is_narrow = is_left ? LEFT_NARROW : RIGHT_NARROW;
  static constexpr bool is_pooled = is_left ? LEFT_POOLED : RIGHT_POOLED;
  static constexpr int stages = is_copied ? STAGES : 2;
  // Floats that are copied for a product in bfloat16 stay floats until they are in fragments.
  static constexpr bool is_wide = is_copied && PACK == 2 && !is_narrow;
  static constexpr int per_chunk = is_wide ? 4 : 4 * PACK;
  static constexpr uint lines = along_k ? of_block : SLICE, chunks = (along_k ? SLICE : of_block) / per_chunk;
  static constexpr int stage_bytes = 16 * lines * chunks, turns = CEIL_DIV(lines * chunks, GROUP_SIZE);
  // ldmatrix can't transpose words. So there a lane loads `span` neighbours, and deals them out to as many strips of 8.
  static constexpr int span = along_k || per_chunk == 8 ? 1 : of_warp == 16 ? 2 : 4;
  static constexpr bool by_matrices = span == 1 && !is_wide;

  typedef Words<1, is_narrow ? 2 : 4> Entry;
  typedef Words<run, is_narrow ? 2 : 4> Entries;
  typedef Words<run, 4> Picks;

  // As it comes from global memory. See Place.
  struct Run {
    Entries entries;
    Picks picks;
    int cell;

    METHOD float entry(int i) const {
      return is_pooled && picks.word(i) != cell + i ? 0.0f : as_float(entries.word(i));
    }
  };

  char* memory;
  uint first;                        // the block's first row or column
  uint own_chunks, own_fragments;    // where in a stage the thread's first ones lie
  int offsets[along_k ? turns : 1];  // of the thread's rows or columns in the operand
  Run gathered[turns][per_chunk / run];

  // In a stage, the chunks of a line change places, so that the lines that load together meet no bank twice.
  // ldmatrix takes one chunk from each of 8 lines, and the other loads take two from each of 4.
  static METHOD uint bytes_to(uint line, uint chunk) {
    const uint row = line / (is_wide && !along_k ? 2 : CEIL_DIV(8, chunks));
    return 16 * (line * chunks + (chunk ^ row * (by_matrices ? 1 : 2) % (chunks < 8 ? chunks : 8)));
  }

  // So many lines and chunks on from the thread's own. The two share no bits, so all but one XOR is a constant.
  METHOD char* address(int stage, uint own, uint line, uint chunk) const {
    const uint further = bytes_to(line, chunk);
    return memory + stage * stage_bytes + (own ^ further % 128) + further / 128 * 128;
  }

  METHOD char* own_chunk(int stage, int turn) const {
    return address(stage, own_chunks, turn * (GROUP_SIZE / chunks), 0);
  }

  // In each turn, the work-group fetches GROUP_SIZE / chunks whole lines.
  static METHOD bool has_turns() { return lines * chunks >= GROUP_SIZE || LOCAL_ID < lines * chunks; }
  static METHOD uint line_in(int turn) { return LOCAL_ID / chunks + turn * (GROUP_SIZE / chunks); }
  static METHOD uint along_line(int entry) { return LOCAL_ID % chunks * per_chunk + entry; }
  static METHOD uint k_of(int turn, int entry) { return along_k ? along_line(entry) : line_in(turn); }

  // Past the last row or column, the last one stands in. Nobody needs those sums, and the loop is spared a test.
  METHOD uint outer_of(int turn, int entry) const {
    const uint outer = first + (along_k ? line_in(turn) : along_line(entry));
    const uint last = outers - (along_k ? 1 : is_copied ? per_chunk : run);
    return outers % of_block == 0 && WINDOW == 1 ? outer : min(outer, last);
  }

  static METHOD const Entry* values(const Problem problem) {
    return (const Entry*)(is_left ? problem.left : problem.right);
  }

  static METHOD Place place(const Problem problem, uint outer, uint k) {
    return is_left ? left_place(problem, outer, k) : right_place(problem, outer, k);
  }

  // `corner` is the warp's first row or column in the block.
  METHOD Slices(const Problem problem, char* memory, uint first, uint corner) : memory(memory), first(first) {
    own_chunks = opaque(bytes_to(line_in(0), LOCAL_ID % chunks));
    if constexpr (by_matrices) {  // they come in the order in which `mma` takes them
      const uint matrix = LOCAL_ID % 32 / 8, row = LOCAL_ID % 8;
      const uint strip = is_left ? matrix % 2 : matrix / 2, half = is_left ? matrix / 2 : matrix % 2;
      const uint outer = corner + 8 * strip;
      own_fragments = opaque(along_k ? bytes_to(outer + row, half) : bytes_to(8 * half + row, outer / 8));
    } else {
      const uint outer = corner + span * LANE_GROUP, k = PACK * LANE_PLACE, along = along_k ? k : outer;
      own_fragments = opaque(bytes_to(along_k ? outer : k, along / 4) + along % 4 * 4);
    }
    if (is_copied) UNROLLED(turn, along_k ? turns : 1)
      offsets[turn] = opaque(place(problem, outer_of(turn, 0), 0).at - place(problem, 0, 0).at);
  }

  // Starts to copy the slice from `k` on: all of it, or one of so many parts.
  METHOD void copy(const Problem problem, int stage, uint k, uint end, int part = 0, int parts = 1) const {
    if (is_copied && has_turns()) UNROLLED(turn, turns) if (turn * parts / turns == part) {
      const uint own_k = k + k_of(turn, 0);
      const Entry* line = values(problem) + (int)place(problem, 0, own_k).at;
      copy_async<is_left && LEFT_IN_L1>(own_chunk(stage, turn), line + offsets[along_k ? turn : 0],
                                        place(problem, outer_of(turn, 0), own_k).exists & (own_k < end));
    }
  }

  // It only loads, with no branch and nothing that uses a value, so that all loads are under way together.
  METHOD void gather(const Problem problem, uint k, uint end) {
    if (!is_copied && has_turns()) UNROLLED(turn, turns) UNROLLED(i, per_chunk / run) {
      const uint own_k = k + k_of(turn, i * run);
      const Place found = place(problem, outer_of(turn, i * run), own_k);
      Run& own = gathered[turn][i] = {};
      own.cell = found.cell;
      if (!found.exists | (own_k >= end)) continue;
      own.entries = *(const Entries*)(values(problem) + found.at);
      if (is_pooled) own.picks = *(const Picks*)((is_left ? problem.left_offsets : problem.right_offsets) + found.at);
    }
  }

  METHOD void store_gathered(int stage) const {
    if (!is_copied && has_turns()) UNROLLED(turn, turns) {
      float entries[per_chunk], words[4];
      UNROLLED(i, per_chunk) entries[i] = gathered[turn][i / run].entry(i % run);
      UNROLLED(i, 4) words[i] = as_float(word_of(entries[PACK * i], entries[PACK * i + PACK - 1]));
      store_floats<4>((float*)own_chunk(stage, turn), words);
    }
  }

  // For each 16 of the warp's rows or columns, the four words that `mma` takes in this step along K.
  METHOD void load_fragments(uint fragments[][4], int stage, int step) const {
    if constexpr (by_matrices) {
      UNROLLED(i, of_warp / 16) {
        if (along_k) load_matrices(fragments[i], address(stage, own_fragments, 16 * i, 2 * step));
        else load_matrices_transposed(fragments[i], address(stage, own_fragments, 16 * step, 2 * i));
      }
    } else {
      UNROLLED(i, of_warp / (8 * span)) UNROLLED(half, 2) {
        const int k = PACK * (8 * step + 4 * half);
        float found[PACK * span];
        if (along_k) load_floats<PACK>(found, (float*)address(stage, own_fragments, 8 * i, k / 4));
        else UNROLLED(j, PACK)
          load_floats<span>(found + j * span, (float*)address(stage, own_fragments, k + j, 2 * span * i));
        UNROLLED(j, span) {
          const int strip = span * i + j, word = is_left ? strip % 2 + 2 * half : strip % 2 * 2 + half;
          fragments[strip / 2][word] = PACK == 1 ? as_int(found[j]) : word_of(found[j], found[(PACK - 1) * span + j]);
        }
      }
    }
  }

  // `mma` cuts off the bits that TF32 lacks, so adding half of the last place first rounds to the nearest. As a sum of
  // floats that keeps NaN, and takes fewer instructions than cvt.rna. Only denormal numbers stay cut off.
  static METHOD void round(uint fragments[][4]) {
    if (is_copied && PACK == 1) UNROLLED(i, of_warp / 16) UNROLLED(j, 4) {
      const uint word = fragments[i][j];
      fragments[i][j] = as_int(fmaf(as_float(word & 0xff800000), 0x1p-11f, as_float(word)));
    }
  }
};
