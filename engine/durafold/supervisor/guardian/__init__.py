"""The parent of every child. It keeps output and receipts, and leaves decisions to the owner.

The owner sends one JSON object a line, `{"id": N, "op": ..., ...}`, and gets `{"id": N, "result":
...}` or `{"id": N, "error": CODE, "message": ...}`, not necessarily in order. Every operation may
be repeated.

    hello    protocol, epoch, revive     Must come first. Fences all lower epochs, for good.
    spawn    generation, output, ...     The start receipt, new or old, or why there is no child.
    find     generation                  The same without spawning; null if it never was spawned.
    attach   generation, output, child   The exit receipt, or null while the child runs.
    wait     generation                  The exit receipt, when there is one.
    signal   generation, number, targets Signals those that have not had it in this generation.
                                         Returns all that have.
    release  generation                  Keeps the last output, and forgets the generation.
    exit
    environment                          That of the last hello, or null. It needs no hello.

A hello may have the owner's `environment`, a `runtime` and an `upgrade`. A guardian of another
runtime executes `upgrade` in place of an answer, whatever the protocol, and is dialled again.

A spawn has `argv`, `cwd`, `env` and `open_files`. It may have a `user`, a `cgroup` to join, and
`streams`: the folder of another generation whose FIFOs it is to write to, or null for none. With
`umask` and `limits` it gets those in place of the guardian's, and with `endless_stdin` a standard
input that stays silent and open in place of /dev/null.

`own_umask` and `own_limits` are the config's. A guardian ignores a field that it does not know, so
its answer to a hello lists the `options` that it does, and it is sent no spawn with any other.
"""

PROTOCOL = 1
OPTIONS = {"own_umask": "umask", "own_limits": "limits"}
"""The fields of a spawn that no child may go without, and their keys in the config."""
MOST_MESSAGE_BYTES = 16 << 20
