"""What an idle owner leaves unloaded."""

import subprocess
import sys
import textwrap


def test_an_owner_loads_neither_tls_nor_asyncio_until_they_are_used():
    code = """
        import sys
        from durafold.supervisor.owner import memory
        memory.defer_imports()
        import durafold.supervisor.owner.serving
        print(*{"_ssl", "asyncio", "idna.core", "tomllib._parser"} & sys.modules.keys(), "loaded")

        from concurrent.futures import ThreadPoolExecutor
        import ssl
        with ThreadPoolExecutor(8) as pool:
            print(*set(pool.map(lambda _: ssl.create_default_context().check_hostname, range(8))))
        import httpx
        with httpx.Client():
            print(httpx.URL("https://bücher.example").raw_host, hasattr(ssl, "nothing"))
    """
    said = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert said.splitlines() == ["loaded", "True", "b'xn--bcher-kva.example' False"]
