from restride.cli import main

main()
