// Prints the first address of a name in any family, or why it has none.

#include <netdb.h>
#include <stdio.h>

int main(int count, char **arguments) {
    struct addrinfo *found;
    char address[64];
    int error = count == 2 ? getaddrinfo(arguments[1], NULL, NULL, &found) : EAI_FAIL;
    if (!error)
        error = getnameinfo(found->ai_addr, found->ai_addrlen, address, sizeof address, NULL, 0,
                            NI_NUMERICHOST);
    fputs(error == EAI_NONAME ? "no such name" : error ? gai_strerror(error) : address, stdout);
}
