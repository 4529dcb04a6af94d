from qdsl.cli import main

main()
