"""`python -m mesh` is the `mesh` command."""

from mesh._cli import main

if __name__ == "__main__":
    main()
