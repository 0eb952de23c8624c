from veles_lite.cli.app import main

main()
