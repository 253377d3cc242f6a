from partnet.cli.app import main

main()
