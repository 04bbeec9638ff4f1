"""`python -m jaxstruct`."""

from jaxstruct._cli.main import main

if __name__ == "__main__":
    main()
