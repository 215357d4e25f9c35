// A libnccl that forwards everything to the one it is linked with, but damages what an
// out-of-place ncclReduce of floats to rank 0 leaves behind. The count picks the damage.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { FIRST_COUNT = 16384, COUNT_STEP = 256 };
enum { NONE, FLIP, SKIP, OVERRUN, UNDERRUN, INPUT, SHIFT, LOST_RANK, STALE, NON_ROOT, LAST_CALL };
// With -w 0 -c 2 -n 3: two checked calls, one untimed and three timed.
enum { CALLS = 6 };

typedef int Reduce(const void*, void*, size_t, int, int, int, void*, void*);

static void* driver(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static void finish(void* stream) {
    if (((int (*)(void*))driver("cuStreamSynchronize"))(stream)) abort();
}

static void fetch(uint32_t* host, const uint32_t* device, size_t count) {
    if (((int (*)(void*, const void*, size_t))driver("cuMemcpyDtoH_v2"))(host, device, 4 * count)) abort();
}

static void store(const uint32_t* device, const uint32_t* host, size_t count) {
    if (((int (*)(const void*, const void*, size_t))driver("cuMemcpyHtoD_v2"))(device, host, 4 * count)) abort();
    finish(NULL);
}

static void flip(const uint32_t* device) {
    uint32_t word;
    fetch(&word, device, 1);
    word ^= 1;
    store(device, &word, 1);
}

int ncclReduce(const uint32_t* in, uint32_t* out, size_t count, int type, int op, int root, void* comm, void* stream) {
    static uint32_t saved[2 * FIRST_COUNT];
    static int calls[LAST_CALL + 1];
    int rank, damage = in == out ? NONE : (count - FIRST_COUNT) / COUNT_STEP, call = ++calls[damage];
    ((int (*)(void*, int*))dlsym(RTLD_NEXT, "ncclCommUserRank"))(comm, &rank);
    if (rank != (damage == NON_ROOT || damage == INPUT)) damage = NONE;

    finish(stream);
    if (damage == SKIP) fetch(saved, out + 5, 1);
    int status = ((Reduce*)dlsym(RTLD_NEXT, "ncclReduce"))(in, out, count, type, op, root, comm, stream);
    finish(stream);
    switch (damage) {
    case FLIP: flip(out + count - 1); break;
    case SKIP: store(out + 5, saved, 1); break;
    case OVERRUN: flip(out + count); break;
    case UNDERRUN: flip(out - 1); break;
    case INPUT: flip(in + 7); break;
    case SHIFT: fetch(saved, out + 4, 4), store(out + 8, saved, 4); break;
    case LOST_RANK: fetch(saved, in, count), store(out, saved, count); break;
    case STALE: call == 1 ? fetch(saved, out, count) : store(out, saved, count); break;
    case NON_ROOT: flip(out + 9); break;
    case LAST_CALL: if (call == CALLS) flip(out + 11); break;
    }
    return status;
}
