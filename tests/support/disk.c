/*
 * A disk that fills, stalls, fails and forgets. disk.rs preloads it into waltee.
 *
 * Faults are switched on by files in $DISK_CONTROL. What each sync makes durable is kept in
 * $DISK_CONTROL/durable under the inode's number: a file's content, or a directory's entries.
 * With $DISK_CAPACITY the files hold at most so many bytes together, and no sync is recorded.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t syncing = PTHREAD_MUTEX_INITIALIZER, growing = PTHREAD_MUTEX_INITIALIZER;

static char *control(char *path, const char *name, unsigned long inode)
{
    int length = snprintf(path, PATH_MAX, "%s/%s", getenv("DISK_CONTROL"), name);
    if (inode)
        snprintf(path + length, PATH_MAX - length, "/%lu", inode);
    return path;
}

static int is_on(const char *fault)
{
    char path[PATH_MAX];
    return access(control(path, fault, 0), F_OK) == 0;
}

/* Whether fd is below $DISK_ROOT. Gives a path by which it can be opened again. */
static int is_ours(int fd, char *alias)
{
    char target[PATH_MAX] = "";
    const char *root = getenv("DISK_ROOT");
    snprintf(alias, PATH_MAX, "/proc/self/fd/%d", fd);
    return readlink(alias, target, sizeof target - 1) > 0 && !strncmp(target, root, strlen(root));
}

static long capacity(void)
{
    const char *bytes = getenv("DISK_CAPACITY");
    return bytes ? atol(bytes) : 0;
}

static long size_of(int parent, const char *name)
{
    struct stat file;
    if (fstatat(parent, name, &file, 0) != 0)
        return 0;
    if (!S_ISDIR(file.st_mode))
        return file.st_size;
    long total = 0;
    DIR *dir = fdopendir(openat(parent, name, O_RDONLY));
    for (struct dirent *entry; dir && (entry = readdir(dir));)
        total += entry->d_name[0] == '.' ? 0 : size_of(dirfd(dir), entry->d_name);
    if (dir)
        closedir(dir);
    return total;
}

static long free_bytes(void)
{
    long bytes = capacity() - size_of(AT_FDCWD, getenv("DISK_ROOT"));
    return bytes > 0 ? bytes : 0;
}

/* Takes space for a file to grow. The files are counted anew only when it seems to run out. */
static int take(long bytes)
{
    static long left;
    pthread_mutex_lock(&growing);
    if (left < bytes)
        left = free_bytes();
    int fits = left >= bytes;
    left -= fits ? bytes : 0;
    pthread_mutex_unlock(&growing);
    return fits;
}

/* A full disk still lets a file be overwritten. */
static int lacks_room(int fd, off64_t offset, size_t size)
{
    char alias[PATH_MAX];
    struct stat file;
    int full = is_on("full");
    if (!(full || capacity()) || !is_ours(fd, alias) || fstat(fd, &file) != 0)
        return 0;
    if (offset < 0)
        offset = lseek(fd, 0, SEEK_CUR);
    long growth = offset + (off64_t) size - file.st_size;
    if (growth <= 0 || (!full && take(growth)))
        return 0;
    errno = ENOSPC;
    return 1;
}

int posix_fallocate(int fd, off_t offset, off_t size)
{
    return lacks_room(fd, offset, size) || fallocate(fd, 0, offset, size) != 0 ? errno : 0;
}

int statvfs(const char *path, struct statvfs *space)
{
    int outcome = statvfs64(path, (struct statvfs64 *) space);
    if (capacity()) {
        space->f_frsize = 1;
        space->f_blocks = capacity();
        space->f_bfree = space->f_bavail = free_bytes();
    }
    return outcome;
}

ssize_t write(int fd, const void *bytes, size_t size)
{
    return lacks_room(fd, -1, size) ? -1 : syscall(SYS_write, fd, bytes, size);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset)
{
    return lacks_room(fd, offset, size) ? -1 : syscall(SYS_pwrite64, fd, bytes, size, offset);
}

/* Files get a second name, so that their inode numbers are never used again. */
static void copy_entries(const char *alias, int out)
{
    char pin[PATH_MAX];
    struct stat file;
    DIR *dir = opendir(alias);
    for (struct dirent *entry; (entry = readdir(dir));) {
        const char *name = entry->d_name;
        if (!strcmp(name, ".") || !strcmp(name, "..") || fstatat(dirfd(dir), name, &file, 0) != 0)
            continue;
        linkat(dirfd(dir), name, AT_FDCWD, control(pin, "pinned", file.st_ino), 0);
        dprintf(out, "%c %lu %s\n", S_ISDIR(file.st_mode) ? 'd' : 'f', file.st_ino, name);
    }
    closedir(dir);
}

/* Whether this is the first sync of a file in the directory to which "failing-once" points. */
static int fails_once(const char *alias)
{
    char fault[PATH_MAX], dir[PATH_MAX] = "", target[PATH_MAX] = "";
    ssize_t length = readlink(control(fault, "failing-once", 0), dir, sizeof dir - 1);
    return length > 0 && readlink(alias, target, sizeof target - 1) > length
        && !strncmp(target, dir, length) && target[length] == '/' && unlink(fault) == 0;
}

int fsync(int fd)
{
    char alias[PATH_MAX], draft[PATH_MAX], path[PATH_MAX];
    struct stat file;
    if (capacity() || !is_ours(fd, alias) || fstat(fd, &file) != 0)
        return 0;
    while (is_on("stalled"))
        usleep(10000);
    if (is_on("failing") || fails_once(alias)) {
        errno = EIO;
        return -1;
    }
    pthread_mutex_lock(&syncing);
    int out = open(control(draft, "draft", 0), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (S_ISDIR(file.st_mode)) {
        copy_entries(alias, out);
    } else {
        int in = open(alias, O_RDONLY);
        linkat(AT_FDCWD, alias, AT_FDCWD, control(path, "pinned", file.st_ino), AT_SYMLINK_FOLLOW);
        sendfile(out, in, NULL, file.st_size);
        close(in);
    }
    close(out);
    rename(draft, control(path, "durable", file.st_ino));
    pthread_mutex_unlock(&syncing);
    return 0;
}

int fdatasync(int fd)
{
    return fsync(fd);
}
