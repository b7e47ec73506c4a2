// Enough of NCCL to be found and called. It opens no connection: every peer is taken to hold the
// same data, and the last of three or more ranks dies in the first collective.

#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6 };
enum { SUM = 0, UINT8 = 1, FLOAT32 = 7, FLOAT64 = 8 };

typedef struct { char bytes[128]; } Id;
typedef struct { int ranks, status; } Group;

int ncclGetVersion(int *version) { *version = 22803; return SUCCESS; }
const char *ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "a peer left" : "invalid"; }
const char *ncclGetLastError(void) { return ""; }
int ncclGetUniqueId(Id *id) { memset(id, 0xab, sizeof *id); return SUCCESS; }
int ncclCommGetAsyncError(Group *group, int *status) { *status = group->status; return SUCCESS; }
int ncclCommAbort(Group *group) { free(group); return SUCCESS; }
int ncclCommDestroy(Group *group) { free(group); return SUCCESS; }

int ncclCommInitRank(Group **group, int ranks, Id id, int rank) {
    Id made;
    ncclGetUniqueId(&made);
    if (memcmp(&id, &made, sizeof id) || rank >= ranks) return INVALID_ARGUMENT;
    *group = calloc(1, sizeof **group);
    (*group)->ranks = ranks;
    return SUCCESS;
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, Group *group) {
    if (type != FLOAT32 && type != FLOAT64) return INVALID_ARGUMENT;
    if (group->ranks > 2) group->status = REMOTE_ERROR;
    int factor = op == SUM ? group->ranks : 1;
    for (size_t i = 0; i < count; i++) {
        if (type == FLOAT32) ((float *)to)[i] = ((const float *)from)[i] * factor;
        else ((double *)to)[i] = ((const double *)from)[i] * factor;
    }
    return SUCCESS;
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Group *group) {
    if (type != UINT8 || root >= group->ranks) return INVALID_ARGUMENT;
    memmove(to, from, count);
    return SUCCESS;
}
