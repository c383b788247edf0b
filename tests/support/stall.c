/*
 * Puts threads to sleep at random, as a busy machine does, so that rare races become common.
 * scripts/test-races preloads it. It acts in waltee, and for half as long in the tests and PostgreSQL.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MILLISECOND 1000000ull
#define SECOND (1000 * MILLISECOND)
/* A signal handler may come here, so a thread's first use must not allocate. */
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))
#define FIND_REAL(name) static __typeof__(name) *real; if (!real) real = dlsym(RTLD_NEXT, #name)

static int longest_ms;
static PER_THREAD uint64_t noise, next_allowed;

__attribute__((constructor)) static void choose_longest(void)
{
    const char *program = program_invocation_short_name, *setting = getenv("WALTEE_STALL_MS");
    int longest = setting ? atoi(setting) : 200;
    if (strcmp(program, "waltee") == 0)
        longest_ms = longest;
    else if (strcmp(program, "postgres") == 0 || strstr(program, "scenarios-") == program)
        longest_ms = longest / 2;
}

/* A thread sleeps for a fifth of its time at most. */
static void stall(unsigned one_in)
{
    if (longest_ms <= 0)
        return;
    int saved_errno = errno;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    uint64_t now = clock.tv_sec * SECOND + clock.tv_nsec;
    noise = (noise ^ now) * 6364136223846793005ull + 1;
    if (now > next_allowed && (noise >> 33) % one_in == 0) {
        uint64_t length = ((noise >> 13) % longest_ms + 1) * MILLISECOND;
        nanosleep(&(struct timespec){length / SECOND, length % SECOND}, NULL);
        next_allowed = now + 5 * length;
    }
    errno = saved_errno;
}

static ssize_t stall_after(ssize_t result, unsigned one_in)
{
    stall(one_in);
    return result;
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    FIND_REAL(connect);
    stall(8);
    return real(fd, address, length);
}

int fsync(int fd)
{
    FIND_REAL(fsync);
    stall(12);
    return real(fd);
}

int fdatasync(int fd)
{
    FIND_REAL(fdatasync);
    stall(12);
    return real(fd);
}

ssize_t send(int fd, const void *bytes, size_t length, int flags)
{
    FIND_REAL(send);
    return stall_after(real(fd, bytes, length, flags), 40);
}

ssize_t recv(int fd, void *bytes, size_t length, int flags)
{
    FIND_REAL(recv);
    return stall_after(real(fd, bytes, length, flags), 60);
}

/* Tests often go on as soon as a line is logged. */
ssize_t write(int fd, const void *bytes, size_t length)
{
    FIND_REAL(write);
    return stall_after(real(fd, bytes, length), fd <= STDERR_FILENO ? 4 : 100);
}

int epoll_wait(int fd, struct epoll_event *events, int most, int timeout)
{
    FIND_REAL(epoll_wait);
    return stall_after(real(fd, events, most, timeout), 60);
}
