// Preloaded into a process, this puts its system clock two hours ahead while the file CLOCK_OFFSET_FILE exists.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && clock == CLOCK_REALTIME && access(getenv("CLOCK_OFFSET_FILE"), F_OK) == 0) {
        time->tv_sec += 2 * 3600;
    }
    return result;
}
