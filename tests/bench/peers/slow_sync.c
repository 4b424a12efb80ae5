// slow_sync LOG PROGRAM [ARG]...: each sync by PROGRAM or its descendants takes 10 ms longer, and adds its
// thread's process id to LOG. Unlike a preloaded library, a filter sees raw system calls and needs no environment.

#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

// Syncs overlap, as on a disk with a queue.
#define AT_ONCE 64
#define HOLD(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF)

static int listener, log_file;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static int process_of(int thread) {
    char text[64];
    int process = 0;
    snprintf(text, sizeof text, "/proc/%d/status", thread);
    FILE *status = fopen(text, "r");
    if (!status) return 0;
    while (fgets(text, sizeof text, status) && sscanf(text, "Tgid: %d", &process) != 1) {}
    fclose(status);
    return process;
}

static void *delay(void *unused) {
    for (;;) {
        struct seccomp_notif call = {0};
        // One listens at a time, or each sync would wake them all.
        pthread_mutex_lock(&turn);
        int failed = ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call);
        pthread_mutex_unlock(&turn);
        if (failed) continue;
        dprintf(log_file, "%d\n", process_of(call.pid));
        usleep(10000);
        struct seccomp_notif_resp answer = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return unused;
}

int main(int count, char **words) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        HOLD(SYS_fsync), HOLD(SYS_fdatasync), HOLD(SYS_syncfs), HOLD(SYS_msync),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (count < 3) return 2;
    log_file = open(words[1], O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    pid_t program = getpid(), child = log_file < 0 || listener < 0 ? -1 : fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != program) return 1;
        pthread_t thread;
        for (int made = 1; made < AT_ONCE; made++) pthread_create(&thread, NULL, delay, NULL);
        delay(NULL);
    }
    if (child > 0) execv(words[2], words + 2);
    perror("slow_sync");
    return 1;
}
