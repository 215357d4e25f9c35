// Writes and checks the benchmark's test data. `src/data/pattern.rs` explains the values and is
// the CPU reference: the two must agree bit for bit.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

enum Kind : u32 { RESULT, INT_SUM, INT_PRODUCT, EXTREME, FLOAT_SUM, FLOAT_PRODUCT };

struct Pattern {
    u64 key, keep, set, sign, unit, a, b, idle;
    u32 kind, width, rank, ranks, active, negate;
};

struct alignas(16) Chunk {
    u64 low, high;
};

// A block covers THREADS * CHUNKS chunks, so each thread has CHUNKS loads in flight.
constexpr u32 THREADS = 256;
constexpr u32 CHUNKS = 4;

__device__ __forceinline__ u64 noise(u64 index, u64 key) {
    u64 x = index * 0x9e3779b97f4a7c15ull + key;
    x ^= x >> 32;
    x *= 0xd6e8feb86659fd93ull;
    return x ^ (x >> 32);
}

__device__ __forceinline__ u64 add_lanes(u64 x, u64 y, u64 sign) {
    return ((x & ~sign) + (y & ~sign)) ^ ((x ^ y) & sign);
}

__device__ __forceinline__ u64 subtract_lanes(u64 x, u64 y, u64 sign) {
    return ((x | sign) - (y & ~sign)) ^ ((x ^ ~y) & sign);
}

template <Kind KIND>
__device__ __forceinline__ u64 input_word(const Pattern& p, u64 index, u32 seat) {
    const u32 pair = seat >> 1;
    const bool second = seat & 1, lead = pair == 0, alone = lead && (p.active & 1);
    const u64 drawn = noise(index, p.key) & p.keep;
    const u64 result = drawn | p.set;
    const u64 u = alone ? 0 : noise(index, p.key + (pair + 1) * 0xc2b2ae3d27d4eb4full);
    if (KIND == INT_SUM) {
        const u64 total = p.a == 1 ? drawn : add_lanes(drawn * p.a, p.b, p.sign);
        const u64 x = second ? subtract_lanes(lead ? total : 0, u, p.sign) : u;
        return p.negate ? subtract_lanes(0, x, p.sign) : x;
    }
    if (KIND == INT_PRODUCT) {
        const u64 flip = alone ? 0 : (u & p.sign) ^ ~p.unit;
        return (lead && second ? result : p.unit) ^ flip;
    }
    if (KIND == EXTREME) {
        const u64 negative = result & p.b;
        const u64 down = p.a ^ (negative - (negative >> (8 * p.width - 1)));
        return lead && second ? result : result ^ (u & p.keep & ~(result ^ down));
    }
    if (KIND == FLOAT_SUM) {
        const u64 scale = result & ~p.a, spare = u & p.a;
        const u64 over = (scale + p.unit) | (((result & p.a) | spare) >> 1);
        const u64 under = (scale ^ p.sign) | (spare & ~result);
        const u64 paired = result ^ spare ^ (second ? 0 : p.sign);
        return (lead && !alone ? (second ? over : under) : paired) + p.b;
    }
    const u64 factor = second ? (lead ? result : p.idle) - p.unit : p.idle + p.unit;
    return alone ? result : factor ^ (u & p.sign);
}

template <Kind KIND>
__device__ __forceinline__ Chunk input_chunk(const Pattern& p, u64 index, u32 seat) {
    return {input_word<KIND>(p, 2 * index, seat), input_word<KIND>(p, 2 * index + 1, seat)};
}

__device__ __forceinline__ Chunk chunk(const Pattern& p, u64 index) {
    if (p.kind == RESULT) {
        return {((noise(2 * index, p.key) & p.keep) | p.set) ^ p.a,
                ((noise(2 * index + 1, p.key) & p.keep) | p.set) ^ p.a};
    }
    const u32 turn = (u32)index * 0x9e3779b9u + (u32)(p.key >> 32);
    u32 role = p.rank + (u32)(((u64)turn * p.ranks) >> 32);
    if (role >= p.ranks) role -= p.ranks;
    if (role >= p.active) return {p.idle, p.idle};
    const u32 seat = role + (p.active & 1);
    if (p.kind == FLOAT_SUM) return input_chunk<FLOAT_SUM>(p, index, seat);
    if (p.kind == INT_SUM) return input_chunk<INT_SUM>(p, index, seat);
    if (p.kind == EXTREME) return input_chunk<EXTREME>(p, index, seat);
    if (p.kind == INT_PRODUCT) return input_chunk<INT_PRODUCT>(p, index, seat);
    return input_chunk<FLOAT_PRODUCT>(p, index, seat);
}

__device__ __forceinline__ u8 byte_of(Chunk value, u32 at) {
    return (u8)((at < 8 ? value.low : value.high) >> (8 * (at & 7)));
}

// Writes `bytes` bytes of the pattern, starting at its chunk `first`.
extern "C" __global__ void __launch_bounds__(THREADS)
fill(u8* data, u64 bytes, u64 first, Pattern p) {
    const bool aligned = ((u64)data & 15) == 0;
    u64 index = (u64)blockIdx.x * (THREADS * CHUNKS) + threadIdx.x;
#pragma unroll 1
    for (u32 k = 0; k < CHUNKS && 16 * index < bytes; k++, index += THREADS) {
        const Chunk value = chunk(p, first + index);
        const u64 left = bytes - 16 * index;
        if (aligned && left >= 16) {
            ((Chunk*)data)[index] = value;
            continue;
        }
#pragma unroll 1
        for (u32 at = 0; at < 16 && at < left; at++) data[16 * index + at] = byte_of(value, at);
    }
}

// Adds the number of elements that differ from the pattern to `tally[0]`, and raises `tally[1]`
// to the complement of the first one's byte offset. Both start at zero.
extern "C" __global__ void __launch_bounds__(THREADS)
check(const u8* data, u64 bytes, u64 first, Pattern p, u64* tally) {
    const u64 start = (u64)blockIdx.x * (THREADS * CHUNKS) + threadIdx.x;
    if (((u64)data & 15) == 0 && 16 * (start + THREADS * (CHUNKS - 1) + 1) <= bytes) {
        Chunk found[CHUNKS];
#pragma unroll
        for (u32 k = 0; k < CHUNKS; k++) found[k] = ((const Chunk*)data)[start + k * THREADS];
        u64 difference = 0;
#pragma unroll
        for (u32 k = 0; k < CHUNKS; k++) {
            const Chunk wanted = chunk(p, first + start + k * THREADS);
            difference |= (found[k].low ^ wanted.low) | (found[k].high ^ wanted.high);
        }
        if (difference == 0) return;
    }

    // A tail, a misaligned buffer or a difference: go through this thread's share byte by byte.
    u64 wrong = 0, earliest = 0, index = start;
#pragma unroll 1
    for (u32 k = 0; k < CHUNKS && 16 * index < bytes; k++, index += THREADS) {
        const Chunk wanted = chunk(p, first + index);
        u32 differing = 0;
#pragma unroll 4
        for (u32 at = 0; at < 16; at++) {
            if (16 * index + at < bytes && data[16 * index + at] != byte_of(wanted, at)) {
                differing |= 1u << (at & ~(p.width - 1));
            }
        }
        if (differing != 0 && wrong == 0) earliest = 16 * index + __ffs(differing) - 1;
        wrong += __popc(differing);
    }
    if (wrong != 0) {
        atomicAdd(tally, wrong);
        atomicMax(tally + 1, ~earliest);
    }
}
