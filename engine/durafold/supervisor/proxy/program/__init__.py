"""The program that carries HTTP from the listening socket to the backends. It decides nothing.

Each generation answers JSON lines on a socket of its own, `{"op": ..., ...}`, in order, with
`{"result": ...}` or `{"error": ...}`. A newer owner may have to talk to an older generation, so
operations and fields are only ever added.

    hello    epoch            Makes this connection the only one that may use the next three.
    routes   routes, whole    Changes some routes, or replaces all. A null route is removed.
    cut      group            Closes the group's requests and WebSockets.
    leave    successor        Stops accepting, and passes connections on as they fall idle.
    counts                    What is open, and whether this generation accepts.
    open     group            How many requests and WebSockets the group has.
    busy     backend, last,   How many requests that address has yet to answer in full. If none
             routes           is to follow it on those routes, that includes the requests for them
                              that are being collected.
    idle     name             For how many seconds the route has had nothing to do.
    wanted                    Answered once requests are held for routes that ask for a wake.
    adopt                     Comes with the descriptors of a predecessor's idle connections.
"""

FOLDER = "run/proxy"
ROUTES_CACHE = f"{FOLDER}/routes.json"
PAGES = "pages"
MOST_MESSAGE_BYTES = 64 << 20


def socket_path(key: str) -> str:
    return f"{FOLDER}/{key}.sock"
