// Kernels that turn f32 gradients into wire formats and back. src/reference.rs computes the same
// bits on the CPU, so every rounding is spelled out: the compiler may not fuse or reorder them.
//
// A CTA of 256 threads handles one group of 4096 values, and each of its warps one block of 512.
// A lane owns four runs of four values, 128 apart, so that a warp's 16-byte accesses are adjacent.
// The wire keeps a lane's values together for the same reason: it is not in the values' order.

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 OWNED = 16;  // values a lane
constexpr u32 SIGN = 0x80000000u;
constexpr u32 EXPONENT = 0x7f800000u;

struct alignas(16) Quad {
    u32 word[4];
};

// Where this lane's first quad is, when every lane of the CTA has `quads` of them.
INLINE u32 first_quad(u32 quads) { return threadIdx.x / WARP * WARP * quads + threadIdx.x % WARP; }

INLINE bool is_finite(float x) { return (__float_as_uint(x) & EXPONENT) != EXPONENT; }

// f32 itself: the layout of gradients, of residuals and of the exact format.
struct Exact {
    static constexpr u32 GROUP_QUADS = 4 * THREADS;
    static constexpr bool FEEDBACK = false;

    INLINE void load(const Quad* group, float (&x)[OWNED]) {
        UNROLL for (u32 q = 0; q < 4; q++) {
            const Quad quad = group[first_quad(4) + q * WARP];
            UNROLL for (u32 i = 0; i < 4; i++) x[4 * q + i] = __uint_as_float(quad.word[i]);
        }
    }

    INLINE void store(Quad* group, float (&x)[OWNED]) {
        UNROLL for (u32 q = 0; q < 4; q++) {
            Quad quad;
            UNROLL for (u32 i = 0; i < 4; i++) quad.word[i] = __float_as_uint(x[4 * q + i]);
            group[first_quad(4) + q * WARP] = quad;
        }
    }
};

struct Bf16 {
    static constexpr u32 GROUP_QUADS = 2 * THREADS;
    static constexpr bool FEEDBACK = false;

    // To nearest, ties to even, in the upper half. A NaN must not round up into the sign.
    INLINE u32 round(float x) {
        const u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff0000u : bits + 0x7fffu + (bits >> 16 & 1);
    }

    INLINE void load(const Quad* group, float (&x)[OWNED]) {
        UNROLL for (u32 q = 0; q < 2; q++) {
            const Quad quad = group[first_quad(2) + q * WARP];
            UNROLL for (u32 i = 0; i < 4; i++) {
                x[8 * q + 2 * i] = __uint_as_float(quad.word[i] << 16);
                x[8 * q + 2 * i + 1] = __uint_as_float(quad.word[i] & 0xffff0000u);
            }
        }
    }

    INLINE void store(Quad* group, float (&x)[OWNED]) {
        UNROLL for (u32 q = 0; q < 2; q++) {
            Quad quad;
            UNROLL for (u32 i = 0; i < 4; i++) {
                quad.word[i] = round(x[8 * q + 2 * i]) >> 16 | (round(x[8 * q + 2 * i + 1]) & 0xffff0000u);
            }
            group[first_quad(2) + q * WARP] = quad;
        }
    }
};

// E4M3 codes, then one f32 scale a block: the power of two that puts the block's largest finite
// value in [128, 256). No finite value then reaches the code for 448, which stands for infinity.
// The conversions are arithmetic, since the instructions for them need sm_89.
struct Fp8 {
    static constexpr u32 GROUP_QUADS = THREADS + 2;
    static constexpr bool FEEDBACK = true;
    enum : u32 { INFINITE = 0x7e, NOT_A_NUMBER = 0x7f };

    INLINE void load(const Quad* group, float (&x)[OWNED]) {
        const Quad quad = group[threadIdx.x];
        const float scale = ((const float*)(group + THREADS))[threadIdx.x / WARP];
        u32 special = 0;
        UNROLL for (u32 w = 0; w < 4; w++) special |= (quad.word[w] & 0x7e7e7e7eu) + 0x02020202u;
        UNROLL for (u32 i = 0; i < OWNED; i++) {
            // A code's fields, moved to where f32 has them, are its value times 2^-120.
            const u32 fields = (u32)((int)(quad.word[i / 4] << (24 - 8 * (i % 4))) >> 4) & 0x87f00000u;
            x[i] = __fmul_rn(__fmul_rn(__uint_as_float(fields), __uint_as_float(247u << 23)), scale);
        }
        if (special & 0x80808080u) {
            UNROLL for (u32 i = 0; i < OWNED; i++) {
                const u32 code = quad.word[i / 4] >> 8 * (i % 4);
                if ((code & 0x7f) == INFINITE) x[i] = __uint_as_float((code << 24 & SIGN) | EXPONENT);
                if ((code & 0x7f) == NOT_A_NUMBER) x[i] = __uint_as_float(0x7fffffffu);
            }
        }
    }

    // Leaves in `x` what the rounding lost, or zero where that is not a finite number.
    INLINE void store(Quad* group, float (&x)[OWNED]) {
        u32 top = 8u << 23;  // keeps the scale and its inverse normal
        UNROLL for (u32 i = 0; i < OWNED; i++) {
            const u32 exponent = __float_as_uint(x[i]) & EXPONENT;
            if (exponent != EXPONENT && exponent > top) top = exponent;
        }
        UNROLL for (u32 lanes = WARP / 2; lanes > 0; lanes /= 2) {
            const u32 other = __shfl_xor_sync(0xffffffffu, top, lanes);
            if (other > top) top = other;
        }
        const float scale = __uint_as_float(top - (7u << 23));
        const float inverse = __uint_as_float((261u << 23) - top);

        Quad quad = {{0, 0, 0, 0}};
        UNROLL for (u32 i = 0; i < OWNED; i++) {
            const u32 sign = __float_as_uint(x[i]) & SIGN;
            const float size = __fmul_rn(__uint_as_float(__float_as_uint(x[i]) & ~SIGN), inverse);
            // Adding a number whose last place is E4M3's at this size rounds to nearest, ties to even.
            const u32 exponent = __float_as_uint(size) & EXPONENT;
            const float shifter = __uint_as_float((exponent > 121u << 23 ? exponent : 121u << 23) + (20u << 23));
            const float rounded = __fsub_rn(__fadd_rn(size, shifter), shifter);
            u32 code = __float_as_uint(__fmul_rn(rounded, __uint_as_float(7u << 23))) >> 20;
            if (exponent == EXPONENT) code = size != size ? NOT_A_NUMBER : INFINITE;
            quad.word[i / 4] |= (code | sign >> 24) << 8 * (i % 4);
            const float lost = __fsub_rn(x[i], __uint_as_float(__float_as_uint(__fmul_rn(rounded, scale)) | sign));
            x[i] = is_finite(lost) ? lost : 0.0f;
        }
        group[threadIdx.x] = quad;
        if (threadIdx.x % WARP == 0) ((float*)(group + THREADS))[threadIdx.x / WARP] = scale;
    }
};

// x = own * weight + each of `parts` received arrays, in that order. `own` may be null.
template <class Format>
INLINE void sum(const Quad* own, float weight, const Quad* received, u32 parts, float (&x)[OWNED]) {
    UNROLL for (u32 i = 0; i < OWNED; i++) x[i] = 0.0f;
    if (own) {
        Exact::load(own + (u64)blockIdx.x * Exact::GROUP_QUADS, x);
        UNROLL for (u32 i = 0; i < OWNED; i++) x[i] = __fmul_rn(x[i], weight);
    }
    _Pragma("unroll 2") for (u32 part = 0; part < parts; part++) {
        float y[OWNED];
        Format::load(received + ((u64)part * gridDim.x + blockIdx.x) * Format::GROUP_QUADS, y);
        UNROLL for (u32 i = 0; i < OWNED; i++) x[i] = __fadd_rn(x[i], y[i]);
    }
}

// Encodes the sum. With feedback it first adds what the last step's rounding lost, unless `*stale`.
template <class Format>
INLINE void encode(const Quad* own, float weight, const Quad* received, u32 parts, Quad* out, Quad* residual,
                   const u32* stale) {
    float x[OWNED], lost[OWNED];
    if (Format::FEEDBACK) {
        residual += (u64)blockIdx.x * Exact::GROUP_QUADS;
        Exact::load(residual, lost);
    }
    sum<Format>(own, weight, received, parts, x);
    if (Format::FEEDBACK && !*stale) {
        UNROLL for (u32 i = 0; i < OWNED; i++) x[i] = __fadd_rn(x[i], lost[i]);
    }
    Format::store(out + (u64)blockIdx.x * Format::GROUP_QUADS, x);
    if (Format::FEEDBACK) Exact::store(residual, x);
}

// Writes the sum as f32. With feedback it sets `*overflowed` if any of it is not finite.
template <class Format>
INLINE void decode(const Quad* own, float weight, const Quad* received, u32 parts, Quad* out, u32* overflowed) {
    float x[OWNED];
    sum<Format>(own, weight, received, parts, x);
    Exact::store(out + (u64)blockIdx.x * Exact::GROUP_QUADS, x);
    if (Format::FEEDBACK) {
        float zero_or_nan = 0.0f;
        UNROLL for (u32 i = 0; i < OWNED; i++) zero_or_nan = __fmaf_rn(x[i], 0.0f, zero_or_nan);
        if (zero_or_nan != zero_or_nan) *overflowed = 1;
    }
}

#define KERNELS(name, Format)                                                                                \
    extern "C" __global__ void __launch_bounds__(256) encode_##name(                                         \
        const Quad* own, float weight, const Quad* received, u32 parts, Quad* out, Quad* residual,           \
        const u32* stale) {                                                                                  \
        encode<Format>(own, weight, received, parts, out, residual, stale);                                  \
    }                                                                                                        \
    extern "C" __global__ void __launch_bounds__(256) decode_##name(                                         \
        const Quad* own, float weight, const Quad* received, u32 parts, Quad* out, u32* overflowed) {        \
        decode<Format>(own, weight, received, parts, out, overflowed);                                       \
    }

KERNELS(exact, Exact)
KERNELS(bf16, Bf16)
KERNELS(fp8, Fp8)

// total += more, a CTA for every 4096 values. `more` is the caller's, so it may be short or unaligned.
extern "C" __global__ void __launch_bounds__(256) accumulate(float* total, const float* more, u64 len) {
    const u64 start = (u64)blockIdx.x * THREADS * OWNED;
    const u64 end = start + THREADS * OWNED;
    if (end <= len && ((u64)total | (u64)more) % sizeof(Quad) == 0) {
        float x[OWNED], y[OWNED];
        Exact::load((const Quad*)(total + start), x);
        Exact::load((const Quad*)(more + start), y);
        UNROLL for (u32 i = 0; i < OWNED; i++) x[i] = __fadd_rn(x[i], y[i]);
        Exact::store((Quad*)(total + start), x);
    } else {
        for (u64 i = start + threadIdx.x; i < end && i < len; i += THREADS) total[i] = __fadd_rn(total[i], more[i]);
    }
}
