"""`python -m jaxstruct`."""

from jaxstruct._app.cli import main

if __name__ == "__main__":
    main()
