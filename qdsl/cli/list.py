"""qdsl list: what the library offers."""

from itertools import groupby


def command() -> None:
    """List the library's formats and stages, with their parameters."""
    from qdsl.lang import catalogue

    for kind, listings in groupby(catalogue(), lambda listing: listing.kind):
        print(f"{kind.capitalize()}s:")
        for listing in listings:
            print(f"  {listing.signature}")
            if listing.summary:
                print(f"      {listing.summary}")
