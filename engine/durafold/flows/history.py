"""A run's history: one line of text for each thing that its function was given or has done.

It is kept in pages, so that adding a line, comparing two histories and storing one cost no work for
each earlier line.
"""

from msgspec import Struct

_PAGE_CHARACTERS = 4096


class History(Struct, frozen=True, forbid_unknown_fields=True):
    full_pages: tuple[str, ...] = ()
    last_page: str = ""

    def add(self, line: str) -> "History":
        page = f"{self.last_page}{line}\n"
        if len(page) < _PAGE_CHARACTERS:
            return History(self.full_pages, page)
        return History((*self.full_pages, page))

    def begins_with(self, earlier: "History") -> bool:
        if self.full_pages is earlier.full_pages:
            return self.last_page.startswith(earlier.last_page)
        count = len(earlier.full_pages)
        if self.full_pages[:count] != earlier.full_pages:
            return False
        page = self.full_pages[count] if count < len(self.full_pages) else self.last_page
        return page.startswith(earlier.last_page)

    def lines_after(self, earlier: "History") -> list[str]:
        """It must begin with `earlier`."""
        text = "".join((*self.full_pages[len(earlier.full_pages) :], self.last_page))
        return text[len(earlier.last_page) :].split("\n")[:-1]
