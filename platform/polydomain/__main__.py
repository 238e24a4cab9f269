from polydomain.cli import main

main()
