// What the scan's kernels share: the sizes, the division of the tokens, and the tables built at the start of a call.
//
//   token     counts through the whole batch: batch * S + position
//   chunk     up to 64 / ranks consecutive tokens of one sequence; its rows (rank, token) fill one tile
//   interval  the chunks from one checkpoint to the next
//   segment   the chunks that one thread block sweeps; it may hold several sequences, or part of one
//   unit      64 columns of one head's values; P = 128 makes two units a head
//   pair      two columns of q and k that rotate together
//   panel     32 pairs, which fill one tile
//   key block the panels that one sweep takes. Y is a sum over the columns of q and k, so wider ones are scanned a
//             block at a time, and each scan adds to the results of those before it
#pragma once

#include "device/sm90/tensor_map.h"
#include "scan.h"

namespace mamba3 {

constexpr int kChunkRows = 64;
constexpr int kPanelPairs = 32;
constexpr int kUnitWidth = 64;
constexpr int kMaxPairs = 64;   // in a key block
constexpr int kMaxWidth = 256;  // P and N

// The panels of a key block. float32 takes two tiles a panel, and R = 8 is compiled for one width only.
constexpr int block_panels(bool wide, int ranks, int N) { return wide || (ranks < 8 && N <= 2 * kPanelPairs) ? 1 : 2; }

// A sweep takes up to 255 registers a thread and the shared memory that sm_86, sm_89 and sm_120 allow a block.
constexpr int kSweepWarps = 4;
constexpr int kSweepsPerSm = 2;
constexpr int kCarryBlocksPerSm = 3;  // limited by registers
constexpr int kSweepSharedBytes = 99 * 1024;

struct alignas(16) Chunk {
  static constexpr int kCount = 0xff, kOpensSequence = 0x100, kClosesSequence = 0x200, kOpensInterval = 0x400;
  int batch, start, sequence;
  int bits;
};

// One token of one head, with t its place in the chunk.
struct alignas(8) Weight {
  float level;  // log2 of the decay from the chunk's start through t
  float later;  // how later tokens see this one: lambda dt + (1 - lambda') dt' of the next token
  float self;   // how it sees itself: lambda dt
  float in;     // 2^level
  float out;    // later * the decay from t to the chunk's end
  // In float32 `level` is a sum of steps so coarse that it is exact, and this is the rest. The difference of two levels
  // is then accurate, however much has decayed before them.
  float fine_level;
};

// The scan of one key block. N stays that of the tensors. Na, the angles and D are the block's own.
struct Problem : Shape {
  Operands in;
  Rows keys[2];           // q and k as the sweeps fetch them, in 16 bits: see split_keys.cu for float32
  int key_width;          // their columns
  TensorMap key_maps[2];  // of those; on Hopper only

  int key_blocks;
  int first_pair, pairs;  // of this block
  int tile_columns[2];    // where the two tiles of a chunk's keys are fetched from
  int side_pieces;        // the 16-byte pieces between the two sides of a pair in those, unless they are interleaved

  bool wide;  // the dtype is float32
  int tokens;
  int ranks;           // R, padded to 1, 2, 4 or 8
  int chunk_tokens;    // 64 / ranks
  int panels;          // 1 or 2
  int tiles;           // of 16 bits that they fill
  int rotated_panels;  // those that hold a pair below Na. In 16 bits the first always counts
  int phase_planes;    // one for each of those, or in float32 two: the upper and the lower 16 bits
  int head_units, units;
  int interval_shift, intervals;  // an interval starts with the chunk that holds a multiple of 2^interval_shift
  bool packed;                    // the chunks are planned on the device
  int max_sequences, max_chunks;  // exact for a dense batch
  int likely_chunks;              // max_chunks, but with seq_idx as if each row were one sequence

  Chunk* chunks;        // (max_chunks)
  int* offsets;         // (max_sequences + 1): each sequence's first token; packed only
  int* first_chunk;     // (max_sequences + 1): of each sequence
  int* row_chunk;       // (sequences + 1): of each row of a state. Without seq_idx it is first_chunk
  int* interval_chunk;  // (intervals + 1)
  Weight* weights;      // (H, tokens)
  uint16_t* phases;     // (H, phase_planes, tokens, 32): the angle since the chunk's start, in 2^-16 turns
  uint32_t* bases;      // (H, max_chunks, 32 * rotated_panels): the angle at the chunk's start, in 2^-32 turns
  int* counters;        // which are cleared with the tables
  int counter_count;
};

// Whether earlier key blocks have begun the results that all of them add to.
constexpr bool continues(const Problem& p) { return p.first_pair > 0; }

// The numbers in one unit's padded state.
constexpr int64_t unit_state_size(const Problem& p) { return p.panels * 2 * kPanelPairs * kUnitWidth; }

// The intervals that start before this token.
constexpr int intervals_before(const Problem& p, int token) {
  return (token + (1 << p.interval_shift) - 1) >> p.interval_shift;
}

// A division of the chunks into segments.
struct Cut {
  // Rows are those of a state. kInRows makes `length` segments of each, and is for a carry that runs to their ends.
  enum By : int { kChunks, kIntervals, kRows, kInRows };
  int segments;
  int length;  // 0 divides the chunks evenly on the device
  By by;
  bool whole;  // no sequence crosses a segment's end
};

// What a segment, or a part of one, hands to its neighbour in the direction of the sweep.
struct Link {
  // No state; that of a sequence which began in it; or one that also passes through all of it.
  enum Kind : int { kNothing, kFresh, kContinued };
  Kind kind;
  float decay;
};

struct Carry {
  Cut cut;
  int parts = 1;  // thread blocks that share one segment's work for a unit
  Link* links;    // (segments, parts, units)
  float* states;  // (segments, parts, units, panels * 64 * 64), in register order
  // (segments, parts, units, 32), from a carry that needs no tables: the phase at the part's end. Until the join, that
  // and the state of a continued sequence count their angles from the part's start. The join changes only a segment's
  // last part.
  uint32_t* phases;
};

// The parts that hand something on. Unless that is wanted, those of the segment at the sweep's far end do not.
constexpr int handing_parts(const Carry& carry) {
  return (carry.cut.segments - (carry.cut.by != Cut::kInRows)) * carry.parts;
}

// The part that hands a segment its state.
template <bool Reverse>
constexpr int entering_part(const Carry& carry, int segment) {
  return Reverse ? (segment + 1) * carry.parts : segment * carry.parts - 1;
}

}  // namespace mamba3
