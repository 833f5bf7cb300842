/* Stands in for NVML, on a machine with two cards of 1 GiB. The system reserves 16 MiB of each, and 48 MiB are used. */
#include <stdint.h>
#include <stdio.h>

enum { MIB = 1 << 20, TOTAL = 1024 * MIB, RESERVED = 16 * MIB, USED = 48 * MIB, INVALID_ARGUMENT = 2 };

int nvmlDeviceGetIndex(uintptr_t card, unsigned *index) { return *index = card - 1, 0; }

/* The simulator's, with its devices in the opposite order. */
int nvmlDeviceGetUUID(uintptr_t card, char *text, unsigned size) {
    return snprintf(text, size, "GPU-7672616d-7020-7369-6d75-6c61746f72%02x", card == 1), 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t card, uint64_t *out) {
    if (!card || !out) return INVALID_ARGUMENT;
    return out[0] = TOTAL, out[1] = TOTAL - RESERVED - USED, out[2] = RESERVED + USED, 0;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t card, uint64_t *out) {
    if (!card || !out) return INVALID_ARGUMENT;
    return out[1] = TOTAL, out[2] = RESERVED, out[3] = TOTAL - RESERVED - USED, out[4] = USED, 0;
}
