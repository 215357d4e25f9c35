// Writes and checks the benchmark's test data. `src/data/pattern.rs` explains the values and is
// the CPU reference: the two must agree bit for bit.
//
// At the speed of memory there is time for about 70 integer instructions a chunk. A rank's seat
// repeats every THREADS chunks, so each thread turns its seat into masks once, and its loop has
// no branches.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

enum Kind : u32 { RESULT, INT_SUM, INT_PRODUCT, EXTREME, FLOAT_SUM, FLOAT_PRODUCT };

struct Pattern {
    u64 key, keep, set, sign, unit, a, b, idle;
    u32 kind, width, rank, ranks, active, negate;
};

struct alignas(16) Chunk {
    u64 low, high;
};

// A block covers THREADS * CHUNKS chunks. A checking thread has LOADS of them in flight.
constexpr u32 THREADS = 256;
constexpr u32 CHUNKS = 16;
constexpr u32 LOADS = 4;
constexpr u64 STEP = 0x9e3779b97f4a7c15ull;

INLINE u64 fold(u64 x) { return x ^ (x >> 32); }
INLINE u64 only(bool wanted, u64 bits) { return wanted ? bits : 0; }

// Where this rank sits in one thread's chunks.
struct Seat {
    bool idle, second, lead, alone;
    u64 multiplier;

    INLINE Seat(const Pattern& p, u64 index) {
        const u32 turn = ((u32)index % THREADS) * 0x9e3779b9u + (u32)(p.key >> 32);
        u32 role = p.rank + (u32)(((u64)turn * p.ranks) >> 32);
        if (role >= p.ranks) role -= p.ranks;
        const u32 seat = role + (p.active & 1);
        idle = role >= p.active;
        second = seat & 1;
        lead = seat < 2 && !idle;
        alone = lead && (p.active & 1);
        multiplier = (seat | 1) * 0xc2b2ae3d27d4eb4full;
    }

    // Whether the pair's own noise enters this rank's value.
    INLINE bool paired() const { return !idle && !alone; }
};

// Each of these makes a word from the result's noise and the pair's.

struct Result {
    u64 keep, set, invert;
    INLINE Result(const Pattern& p, const Seat&) : keep(p.keep), set(p.set), invert(p.a) {}
    INLINE u64 word(u64 noise, u64) const { return ((noise & keep) | set) ^ invert; }
};

// The total less the pair's noise, or either alone; a negated input swaps the two sides.
struct IntSum {
    u64 keep, offset, sign;
    u32 times, own, swap;
    INLINE IntSum(const Pattern& p, const Seat& s)
        : keep(only(s.lead && s.second, p.keep)), offset(only(s.lead && s.second, p.b)), sign(p.sign),
          times(p.a), own(s.paired()), swap(s.second == (p.negate != 0)) {}
    INLINE u64 word(u64 noise, u64 u) const {
        const u64 total = (noise & keep) * times + offset, other = only(own, u);
        const u64 x = swap ? other : total, y = swap ? total : other;
        return ((x | sign) - (y & ~sign)) ^ ((x ^ ~y) & sign);
    }
};

struct Product {
    u64 keep, add, signs, flip;
    INLINE Product(const Pattern& p, const Seat& s) : signs(only(s.paired(), p.sign)) {
        const bool holds = s.lead && s.second;
        keep = only(holds, p.keep & ~p.set);
        if (p.kind == INT_PRODUCT) {
            add = p.unit;
            flip = only(s.paired(), ~p.unit);
        } else {
            add = (holds ? p.set : p.idle) + only(s.paired(), s.second ? 0 - p.unit : p.unit);
            flip = 0;
        }
    }
    INLINE u64 word(u64 noise, u64 u) const { return ((noise & keep) + add) ^ (u & signs) ^ flip; }
};

struct Extreme {
    u64 keep, set, down, signs, free;
    u32 top;
    INLINE Extreme(const Pattern& p, const Seat& s)
        : keep(p.keep), set(p.set), down(p.a), signs(p.b), free(only(!(s.lead && s.second), p.keep)),
          top(8 * p.width - 1) {}
    INLINE u64 word(u64 noise, u64 u) const {
        const u64 result = (noise & keep) | set, negative = result & signs;
        return result ^ (u & free & ~(result ^ down ^ (negative - (negative >> top))));
    }
};

struct FloatSum {
    u64 scale, kept, spare, flip, add;
    u32 disjoint, halve;
    INLINE FloatSum(const Pattern& p, const Seat& s) {
        const bool splits = s.lead && !s.alone;
        scale = only(!s.idle, p.keep & ~p.a);
        kept = only(!s.idle && !(splits && !s.second), p.a);
        spare = only(s.paired(), p.a);
        flip = only(!s.idle && !s.second, p.sign);
        add = only(!s.idle, p.set + p.b) + only(splits && s.second, p.unit);
        disjoint = splits ? ~0u : 0;
        halve = splits && s.second;
    }
    INLINE u64 word(u64 noise, u64 u) const {
        const u64 taken = noise & ((u64)disjoint << 32 | disjoint);
        return ((noise & scale) ^ flip) + (((noise & kept) ^ (u & spare & ~taken)) >> halve) + add;
    }
};

// One thread's chunks, THREADS apart.
template <class Values> struct Stream {
    Values values;
    u64 multiplier, state;

    INLINE Stream(const Pattern& p, const Seat& seat, u64 index)
        : values(p, seat), multiplier(seat.multiplier), state(2 * index * STEP + p.key) {}

    INLINE u64 word(u64 x) const {
        return values.word(fold(fold(x) * 0xd6e8feb86659fd93ull), fold(fold(x) * multiplier));
    }

    INLINE Chunk next() {
        const Chunk chunk = {word(state), word(state + STEP)};
        state += 2 * THREADS * STEP;
        return chunk;
    }
};

INLINE u8 byte_of(Chunk value, u32 at) {
    return (u8)((at < 8 ? value.low : value.high) >> (8 * (at & 7)));
}

// Whether the chunk at byte `at` is whole and aligned.
INLINE bool is_whole(const u8* data, u64 bytes, u64 at) {
    return ((u64)data & 15) == 0 && at + 16 <= bytes;
}

// Whether that holds for all chunks of the thread that starts at chunk `start`.
INLINE bool is_plain(const u8* data, u64 bytes, u64 start) {
    return is_whole(data, bytes, 16 * (start + THREADS * (CHUNKS - 1)));
}

template <class Values> INLINE void fill_with(u8* data, u64 bytes, u64 start, Stream<Values> stream) {
    if (is_plain(data, bytes, start)) {
        Chunk* chunks = (Chunk*)data + start;
#pragma unroll 2
        for (u32 k = 0; k < CHUNKS; k++) chunks[k * THREADS] = stream.next();
        return;
    }
#pragma unroll 1
    for (u64 k = 0, at = 16 * start; k < CHUNKS && at < bytes; k++, at += 16 * THREADS) {
        const Chunk value = stream.next();
        if (is_whole(data, bytes, at)) {
            *(Chunk*)(data + at) = value;
            continue;
        }
#pragma unroll 1
        for (u32 i = 0; i < 16 && at + i < bytes; i++) data[at + i] = byte_of(value, i);
    }
}

template <class Values>
INLINE void check_with(const u8* data, u64 bytes, u64 start, Stream<Values> stream, u32 width, u64* tally) {
    if (is_plain(data, bytes, start)) {
        const Chunk* chunks = (const Chunk*)data + start;
        u64 difference = 0;
#pragma unroll 1
        for (u32 round = 0; round < CHUNKS / LOADS; round++, chunks += LOADS * THREADS) {
            Chunk found[LOADS];
#pragma unroll
            for (u32 k = 0; k < LOADS; k++) found[k] = chunks[k * THREADS];
#pragma unroll
            for (u32 k = 0; k < LOADS; k++) {
                const Chunk wanted = stream.next();
                difference |= (found[k].low ^ wanted.low) | (found[k].high ^ wanted.high);
            }
        }
        if (difference == 0) return;
        stream.state -= CHUNKS * 2 * THREADS * STEP;
    }

    // A tail, a misaligned buffer or a difference: go through this thread's share with care.
    u64 wrong = 0, earliest = 0;
#pragma unroll 1
    for (u64 k = 0, at = 16 * start; k < CHUNKS && at < bytes; k++, at += 16 * THREADS) {
        const Chunk wanted = stream.next();
        if (is_whole(data, bytes, at)) {
            const Chunk found = *(const Chunk*)(data + at);
            if (found.low == wanted.low && found.high == wanted.high) continue;
        }
        u32 differing = 0;
#pragma unroll 1
        for (u32 i = 0; i < 16 && at + i < bytes; i++) {
            if (data[at + i] != byte_of(wanted, i)) differing |= 1u << (i & ~(width - 1));
        }
        if (differing != 0 && wrong == 0) earliest = at + __ffs(differing) - 1;
        wrong += __popc(differing);
    }
    if (wrong != 0) {
        atomicAdd(tally, wrong);
        atomicMax(tally + 1, ~earliest);
    }
}

// Does this thread's share of the filling or, with a `tally`, of the checking.
template <bool CHECK, class Values>
INLINE void work_with(u8* data, u64 bytes, u64 first, const Pattern& p, u64* tally) {
    const u64 start = (u64)blockIdx.x * (THREADS * CHUNKS) + threadIdx.x;
    const Stream<Values> stream(p, Seat(p, first + start), first + start);
    if (CHECK) check_with(data, bytes, start, stream, p.width, tally);
    else fill_with(data, bytes, start, stream);
}

template <bool CHECK> INLINE void work(u8* data, u64 bytes, u64 first, const Pattern& p, u64* tally) {
    if (p.kind == RESULT) work_with<CHECK, Result>(data, bytes, first, p, tally);
    else if (p.kind == FLOAT_SUM) work_with<CHECK, FloatSum>(data, bytes, first, p, tally);
    else if (p.kind == INT_SUM) work_with<CHECK, IntSum>(data, bytes, first, p, tally);
    else if (p.kind == EXTREME) work_with<CHECK, Extreme>(data, bytes, first, p, tally);
    else work_with<CHECK, Product>(data, bytes, first, p, tally);
}

// Writes `bytes` bytes of the pattern, starting at its chunk `first`.
extern "C" __global__ void __launch_bounds__(THREADS)
fill(u8* data, u64 bytes, u64 first, Pattern p) {
    work<false>(data, bytes, first, p, nullptr);
}

// Adds the number of elements that differ from the pattern to `tally[0]`, and raises `tally[1]`
// to the complement of the first one's byte offset. Both start at zero.
extern "C" __global__ void __launch_bounds__(THREADS)
check(u8* data, u64 bytes, u64 first, Pattern p, u64* tally) {
    work<true>(data, bytes, first, p, tally);
}
