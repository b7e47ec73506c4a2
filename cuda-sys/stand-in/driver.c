// A stand-in for libcuda.so.1: two cards, with host memory behind them and all work done at once,
// but for a copy from page-locked memory, which waits for the next call that concerns its card.
//
// It is stricter than the real driver in one way: every call must be made with its own card's
// context current. src/stand_in.rs wraps the `stand_in_*` controls at the end.

#include "machine.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>

enum { CARDS = 2, GRANULARITY = 2 << 20, MAX_KERNELS = 16, MAX_NAME = 128 };
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
};

typedef struct { size_t contexts, calls, bytes, addresses, objects, launches, waits; } Usage;
typedef struct { char *to; const char *from; size_t bytes; } Copy;
typedef struct { Usage usage; size_t capacity; bool lost; Copy queued; } Card;
typedef void (*Kernel)(void **arguments);

// Any handle or range that the driver gives out.
typedef enum { HANDLE, BUFFER, MEMORY, RESERVATION, MAPPING, PAGE_LOCKED } Kind;
typedef struct Object {
    struct Object *next;
    Kind kind;
    Card *card;
    char *address;
    size_t bytes;
    int references;         // MEMORY: its handle, and its mappings
    struct Object *memory;  // MAPPING
    double milliseconds;    // an event
} Object;

// The leading fields of CUmemAllocationProp, and CUmemAccessDesc.
typedef struct { int type, handle_types, location_type, card; } Properties;
typedef struct { int location_type, card, flags; } Access;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local Card *current;
static Card cards[CARDS] = {{.capacity = 1 << 30}, {.capacity = 1 << 30}};
static Object *objects;
static int version;
static bool is_wsl, refuses_locks;
static struct { char call[MAX_NAME]; int skip, status; } failure;
static struct { char name[MAX_NAME]; Kernel body; } kernels[MAX_KERNELS];

static void unlock(int *guard) { (void)guard; pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock), unused)) int guard = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, status) do { if (!(condition)) return status; } while (0)
#define TRY(call) do { int status = (call); REQUIRE(status == OK, status); } while (0)

// Each function starts with one of these, as it concerns no card or a given one.
#define ENTER LOCK; TRY(injected(__func__))
#define ENTER_ON(card) ENTER; TRY(use(card))

static int injected(const char *call) {
    if (strcmp(call, failure.call) != 0 || failure.skip-- > 0) return OK;
    failure.call[0] = 0;
    return failure.status;
}

static int use(Card *card) {
    REQUIRE(card && card == current, INVALID_CONTEXT);
    card->usage.calls++;
    if (card->queued.bytes) memcpy(card->queued.to, card->queued.from, card->queued.bytes);
    card->queued.bytes = 0;
    return card->lost ? ILLEGAL_ADDRESS : OK;
}

static Card *card_at(int ordinal) { return ordinal >= 0 && ordinal < CARDS ? &cards[ordinal] : NULL; }
static size_t free_bytes(Card *c) { return c->capacity > c->usage.bytes ? c->capacity - c->usage.bytes : 0; }

static Object *create(Kind kind, char *address, size_t bytes) {
    Object *object = malloc(sizeof *object);
    if (!object) abort();
    *object = (Object){objects, kind, current, address, bytes, .references = 1};
    current->usage.objects++;
    if (kind == BUFFER || kind == MEMORY) current->usage.bytes += bytes;
    if (kind == RESERVATION) current->usage.addresses += bytes;
    return objects = object;
}

static int release(Object *object) {
    if (--object->references > 0) return OK;
    Usage *usage = &object->card->usage;
    usage->objects--;
    if (object->kind == BUFFER || object->kind == MEMORY) usage->bytes -= object->bytes;
    if (object->kind == RESERVATION) usage->addresses -= object->bytes;
    Object **link = &objects;
    while (*link != object) link = &(*link)->next;
    *link = object->next;
    free(object);
    return OK;
}

// An object of the current card that overlaps a range.
static Object *find(Kind kind, const char *address, size_t bytes) {
    for (Object *o = objects; o; o = o->next)
        if (o->kind == kind && o->card == current && o->address < address + bytes &&
            address < o->address + o->bytes)
            return o;
    return NULL;
}

// Whether the current card has memory behind all of a range.
static bool backed(const char *address, size_t bytes) {
    for (const char *end = address + bytes; address < end;) {
        Object *o = find(MAPPING, address, 1);
        if (!o && !(o = find(BUFFER, address, 1))) return false;
        address = o->address + o->bytes;
    }
    return true;
}

// Fresh inaccessible pages, in place of any at `address`.
static char *blank_pages(char *address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, bytes, PROT_NONE, flags, -1, 0);
}

// Devices and contexts

int cuInit(unsigned flags) { ENTER; return flags ? INVALID_VALUE : OK; }
int cuDriverGetVersion(int *out) { ENTER; *out = version ? version : setting("STAND_IN_DRIVER", 13000); return OK; }
int cuGetErrorName(int status, const char **out) { (void)status; *out = NULL; return INVALID_VALUE; }
int cuGetErrorString(int status, const char **out) {
    *out = status == OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in driver";
    return OK;
}
int cuDeviceGetCount(int *out) { ENTER; *out = CARDS; return OK; }
int cuDeviceGet(int *out, int ordinal) { ENTER; *out = ordinal; return card_at(ordinal) ? OK : INVALID_DEVICE; }

int cuDeviceGetName(char *out, int size, int device) {
    ENTER;
    cards[device].usage.calls++;
    snprintf(out, size, "Stand-in %d", device);
    return OK;
}

int cuDeviceGetAttribute(int *out, int attribute, int device) {
    ENTER;
    cards[device].usage.calls++;
    switch (attribute) {
    case 16: *out = 4; return OK;                 // multiprocessors
    case 75: *out = card_arch() / 10; return OK;  // compute capability, major
    case 76: *out = card_arch() % 10; return OK;  // and minor
    case 91: *out = !is_wsl; return OK;           // host memory has its own address on the card
    case 102: *out = setting("STAND_IN_VIRTUAL_MEMORY", 1); return OK;
    default: return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxRetain(Card **out, int device) {
    ENTER;
    *out = &cards[device];
    cards[device].usage.contexts++;
    return OK;
}
int cuCtxSetCurrent(Card *card) { ENTER; current = card; return OK; }
int cuCtxSynchronize(void) { ENTER_ON(current); current->usage.waits++; return OK; }

// Streams, events and kernels

int cuStreamCreate(Object **out, unsigned flags) { ENTER_ON(current); (void)flags; *out = create(HANDLE, NULL, 0); return OK; }
int cuStreamDestroy_v2(Object *stream) { ENTER_ON(stream->card); return release(stream); }
int cuStreamQuery(Object *stream) { ENTER_ON(stream->card); return OK; }
int cuStreamSynchronize(Object *stream) { ENTER_ON(stream->card); current->usage.waits++; return OK; }

// It records no graphs, which callers must cope with.
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuStreamBeginCapture_v2)
UNSUPPORTED(cuStreamEndCapture)
UNSUPPORTED(cuGraphInstantiateWithFlags)
UNSUPPORTED(cuGraphLaunch)
UNSUPPORTED(cuGraphDestroy)
UNSUPPORTED(cuGraphExecDestroy)

int cuEventCreate(Object **out, unsigned flags) { ENTER_ON(current); (void)flags; *out = create(HANDLE, NULL, 0); return OK; }
int cuEventDestroy_v2(Object *event) { ENTER_ON(event->card); return release(event); }
int cuStreamWaitEvent(Object *stream, Object *event, unsigned flags) { ENTER_ON(stream->card); return event && !flags ? OK : INVALID_VALUE; }
int cuEventSynchronize(Object *event) { ENTER_ON(event->card); return OK; }

int cuEventRecord(Object *event, Object *stream) {
    ENTER_ON(stream->card);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
    return OK;
}

int cuEventElapsedTime(float *out, Object *start, Object *end) {
    ENTER_ON(end->card);
    *out = end->milliseconds - start->milliseconds;
    return OK;
}

int cuModuleLoadDataEx(Object **out, const void *image, unsigned count, int *options, void **values) {
    ENTER_ON(current);
    (void)count, (void)options, (void)values;
    // PTX runs on any later card, and a cubin on the later ones of its major version.
    const char *target = strstr(image, ".target sm_");
    int arch;
    if (target) REQUIRE(atoi(target + strlen(".target sm_")) <= card_arch(), INVALID_PTX);
    if (sscanf(image, "cubin for sm_%d", &arch) == 1)
        REQUIRE(arch / 10 == card_arch() / 10 && arch <= card_arch(), NO_BINARY_FOR_GPU);
    *out = create(HANDLE, NULL, 0);
    return OK;
}
int cuModuleUnload(Object *module) { ENTER_ON(module->card); return release(module); }

// No code is read: a module has the kernels that the test has defined.
int cuModuleGetFunction(Kernel *out, Object *module, const char *name) {
    ENTER_ON(module->card);
    for (int i = 0; i < MAX_KERNELS && kernels[i].body; i++)
        if (strcmp(name, kernels[i].name) == 0) return *out = kernels[i].body, OK;
    return NOT_FOUND;
}

static unsigned most_shared_bytes(void) {
    switch (card_arch()) {
    case 50: case 60: case 61: return 49152;
    case 70: return 98304;
    case 75: return 65536;
    case 80: return 166912;
    case 90: case 100: return 232448;
    default: return 101376;
    }
}

int cuFuncSetAttribute(Kernel kernel, int attribute, int shared) {
    ENTER_ON(current);
    (void)kernel, (void)attribute;
    return (unsigned)shared <= most_shared_bytes() ? OK : INVALID_VALUE;
}

int cuLaunchKernel(Kernel kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Object *stream, void **arguments, void **extra) {
    ENTER_ON(stream->card);
    (void)extra;
    REQUIRE(shared <= most_shared_bytes(), INVALID_VALUE);
    REQUIRE(gx && gy && gz && bx && by && bz && bx * by * bz <= 1024, INVALID_VALUE);
    current->usage.launches++;
    kernel(arguments);
    return OK;
}

enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
typedef struct { int id; char rest[68]; } Attribute;
typedef struct { unsigned gx, gy, gz, bx, by, bz, shared; Object *stream; Attribute *attributes; unsigned count; } Launch;

// A test learns of an early launch by making this fail.
static int start_early(void) { ENTER; return OK; }

int cuLaunchKernelEx(const Launch *it, Kernel kernel, void **arguments, void **extra) {
    for (unsigned i = 0; i < it->count; i++)
        if (it->attributes[i].id == PROGRAMMATIC_STREAM_SERIALIZATION) TRY(start_early());
    return cuLaunchKernel(kernel, it->gx, it->gy, it->gz, it->bx, it->by, it->bz, it->shared, it->stream, arguments, extra);
}

// Plain memory

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER_ON(current);
    *free = free_bytes(current);
    *total = current->capacity;
    return OK;
}

static int allocate(char **out, size_t bytes) {
    REQUIRE(bytes, INVALID_VALUE);
    REQUIRE(bytes <= free_bytes(current) && posix_memalign((void **)out, 256, bytes) == 0, is_wsl ? NOT_READY : OUT_OF_MEMORY);
    create(BUFFER, *out, bytes);
    return OK;
}

static int deallocate(char *address) {
    Object *buffer = find(BUFFER, address, 1);
    REQUIRE(buffer && buffer->address == address, INVALID_VALUE);
    free(address);
    return release(buffer);
}

static int copy(void *to, const void *from, size_t bytes, bool valid) {
    REQUIRE(valid, INVALID_VALUE);
    memcpy(to, from, bytes);
    return OK;
}

int cuMemAlloc_v2(char **out, size_t bytes) { ENTER_ON(current); return allocate(out, bytes); }
int cuMemFree_v2(char *address) { ENTER_ON(current); return deallocate(address); }
int cuMemAllocAsync(char **out, size_t bytes, Object *stream) { ENTER_ON(stream->card); return allocate(out, bytes); }
int cuMemFreeAsync(char *address, Object *stream) { ENTER_ON(stream->card); return deallocate(address); }

int cuMemHostAlloc(char **out, size_t bytes, unsigned flags) {
    ENTER_ON(current);
    REQUIRE(!flags && (*out = malloc(bytes)), INVALID_VALUE);
    create(PAGE_LOCKED, *out, bytes);
    return OK;
}

int cuMemHostRegister_v2(char *address, size_t bytes, unsigned flags) {
    ENTER_ON(current);
    REQUIRE(flags == 2 && bytes && !find(PAGE_LOCKED, address, bytes), INVALID_VALUE);
    REQUIRE(!refuses_locks, OUT_OF_MEMORY);
    create(PAGE_LOCKED, address, bytes);
    return OK;
}

int cuMemHostUnregister(char *address) {
    ENTER_ON(current);
    Object *lock = find(PAGE_LOCKED, address, 1);
    return lock && lock->address == address ? release(lock) : INVALID_VALUE;
}

// A copy's host side is all ordinary memory, or all within one lock.
static bool is_uniform(const char *address, size_t bytes) {
    Object *lock = find(PAGE_LOCKED, address, bytes);
    return !lock || (lock->address <= address && address + bytes <= lock->address + lock->bytes);
}

// It knows one attribute: the type of host memory, which is 1 if that is page-locked.
int cuPointerGetAttributes(unsigned count, int *attributes, unsigned **results, const char *address) {
    ENTER_ON(current);
    REQUIRE(count == 1 && attributes[0] == 2, INVALID_VALUE);
    *results[0] = find(PAGE_LOCKED, address, 1) != NULL;
    return OK;
}

int cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t bytes, Object *stream) {
    ENTER_ON(stream->card);
    REQUIRE(is_uniform(from, bytes), INVALID_VALUE);
    if (find(PAGE_LOCKED, from, 1) && backed(to, bytes)) return current->queued = (Copy){to, from, bytes}, OK;
    return copy(to, from, bytes, backed(to, bytes));
}

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t bytes, Object *stream) {
    ENTER_ON(stream->card);
    return copy(to, from, bytes, backed(from, bytes) && is_uniform(to, bytes));
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, Object *stream) {
    ENTER_ON(stream->card);
    bool apart = to + bytes <= from || from + bytes <= to;
    return copy(to, from, bytes, apart && backed(to, bytes) && backed(from, bytes));
}

int cuMemsetD8Async(char *to, unsigned char byte, size_t bytes, Object *stream) {
    ENTER_ON(stream->card);
    REQUIRE(backed(to, bytes), INVALID_VALUE);
    memset(to, byte, bytes);
    return OK;
}

// Virtual memory

int cuMemGetAllocationGranularity(size_t *out, const Properties *properties, int option) {
    ENTER_ON(card_at(properties->card));
    (void)option;
    *out = GRANULARITY;
    return OK;
}

int cuMemAddressReserve(char **out, size_t bytes, size_t alignment, char *hint, uint64_t flags) {
    ENTER_ON(current);
    (void)alignment, (void)hint;
    REQUIRE(bytes && bytes % GRANULARITY == 0 && !flags, INVALID_VALUE);
    REQUIRE((*out = blank_pages(NULL, bytes)) != MAP_FAILED, OUT_OF_MEMORY);
    create(RESERVATION, *out, bytes);
    return OK;
}

int cuMemAddressFree(char *address, size_t bytes) {
    ENTER_ON(current);
    Object *range = find(RESERVATION, address, 1);
    REQUIRE(range && range->address == address && range->bytes == bytes, INVALID_VALUE);
    REQUIRE(!find(MAPPING, address, bytes), INVALID_VALUE);
    munmap(address, bytes);
    return release(range);
}

int cuMemCreate(Object **out, size_t bytes, const Properties *properties, uint64_t flags) {
    ENTER_ON(card_at(properties->card));
    REQUIRE(bytes && bytes % GRANULARITY == 0 && !flags, INVALID_VALUE);
    REQUIRE(bytes <= free_bytes(current) || is_wsl, OUT_OF_MEMORY);
    *out = create(MEMORY, NULL, bytes);
    return OK;
}
int cuMemRelease(Object *memory) { ENTER_ON(memory->card); return release(memory); }

int cuMemMap(char *address, size_t bytes, size_t offset, Object *memory, uint64_t flags) {
    ENTER_ON(memory->card);
    Object *range = find(RESERVATION, address, 1);
    REQUIRE(range && address + bytes <= range->address + range->bytes, INVALID_VALUE);
    REQUIRE((address - range->address) % GRANULARITY == 0, INVALID_VALUE);
    REQUIRE(!offset && !flags && bytes == memory->bytes && !find(MAPPING, address, bytes), INVALID_VALUE);
    create(MAPPING, address, bytes)->memory = memory;
    memory->references++;
    return OK;
}

int cuMemSetAccess(char *address, size_t bytes, const Access *access, size_t count) {
    ENTER_ON(card_at(access->card));
    REQUIRE(count == 1 && backed(address, bytes), INVALID_VALUE);
    REQUIRE(!is_wsl || current->usage.bytes <= current->capacity, NOT_READY);
    return mprotect(address, bytes, PROT_READ | PROT_WRITE) == 0 ? OK : OUT_OF_MEMORY;
}

int cuMemUnmap(char *address, size_t bytes) {
    ENTER_ON(current);
    Object *mapping = find(MAPPING, address, 1);
    REQUIRE(mapping && mapping->address == address && mapping->bytes == bytes, INVALID_VALUE);
    blank_pages(address, bytes);
    release(mapping->memory);
    return release(mapping);
}

// Controls

void stand_in_usage(int ordinal, Usage *out) { LOCK; *out = cards[ordinal].usage; }
void stand_in_set_version(int number) { LOCK; version = number; }
void stand_in_set_capacity(int ordinal, size_t bytes) { LOCK; cards[ordinal].capacity = bytes; }
void stand_in_act_as_wsl(void) { LOCK; is_wsl = true; }
void stand_in_refuse_locks(bool refuses) { LOCK; refuses_locks = refuses; }
void stand_in_lose_context(int ordinal) { LOCK; cards[ordinal].lost = true; }

void stand_in_fail(const char *call, int skip, int status) {
    LOCK;
    snprintf(failure.call, MAX_NAME, "%s", call);
    failure.skip = skip;
    failure.status = status;
}

void stand_in_define_kernel(const char *name, Kernel body) {
    LOCK;
    int i = 0;
    while (kernels[i].body && strcmp(name, kernels[i].name) != 0)
        if (++i == MAX_KERNELS) abort();
    snprintf(kernels[i].name, MAX_NAME, "%s", name);
    kernels[i].body = body;
}
