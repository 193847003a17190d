from followd.cli import main

main()
