// Preloaded into HyperQueue, which has no option to listen on less than every address.

#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

// Its tasks must not pay for loading this.
__attribute__((constructor)) static void spare_children(void) {
    unsetenv("LD_PRELOAD");
}

int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t length) {
    if (given.__sockaddr__->sa_family != AF_INET) return syscall(SYS_bind, socket, given.__sockaddr__, length);
    struct sockaddr_in address = *given.__sockaddr_in__;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, socket, &address, sizeof address);
}
