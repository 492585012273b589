#include "server/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <strings.h>

#include "base/buffer.h"

/* "name:80" gives "name", and "[::1]:80" gives "::1". */
static struct str host_name(const char *authority)
{
    bool bracketed = authority[0] == '[';
    return (struct str){authority + bracketed, strcspn(authority + bracketed, bracketed ? "]" : ":/")};
}

static const char *origin_authority(const char *origin)
{
    const char *separator = strstr(origin, "://");
    return separator ? separator + 3 : "";
}

static bool same_name(struct str a, struct str b)
{
    return a.length == b.length && !strncasecmp(a.data, b.data, a.length);
}

/* Whoever owns a domain can point it at this machine, and so become the same origin. Nobody can with these. */
static bool is_unownable(struct str name)
{
    char text[INET6_ADDRSTRLEN + 1];
    struct in6_addr address;
    snprintf(text, sizeof text, "%.*s", STR_ARGS(name));
    return same_name(name, STR("localhost")) || inet_pton(AF_INET, text, &address) == 1 ||
           inet_pton(AF_INET6, text, &address) == 1;
}

bool access_allows_host(const struct access_rules *rules, const char *host)
{
    if (!rules->loopback || !host || is_unownable(host_name(host)))
        return true;
    for (int i = 0; i < rules->origin_count; i++) {
        const char *origin = rules->origins[i];
        if (!strcmp(origin, "*") || same_name(host_name(host), host_name(origin_authority(origin))))
            return true;
    }
    return false;
}

bool access_allows_origin(const struct access_rules *rules, const char *origin, const char *host)
{
    if (!origin || (host && is_unownable(host_name(host)) && !strcasecmp(origin_authority(origin), host)))
        return true;
    for (int i = 0; i < rules->origin_count; i++) {
        struct str listed = str_from(rules->origins[i]);
        listed.length -= listed.length && listed.data[listed.length - 1] == '/';
        if (str_equal(listed, STR("*")) || same_name(listed, str_from(origin)))
            return true;
    }
    return false;
}

static bool is_key(const struct access_rules *rules, const char *given)
{
    return given && strlen(given) == strlen(rules->api_key) && !CRYPTO_memcmp(given, rules->api_key, strlen(given));
}

bool access_allows_key(const struct access_rules *rules, const char *authorization, const char *x_api_key)
{
    static const char scheme[] = "Bearer ";
    bool bearer = authorization && !strncasecmp(authorization, scheme, strlen(scheme));
    return !rules->api_key || is_key(rules, x_api_key) || (bearer && is_key(rules, authorization + strlen(scheme)));
}
