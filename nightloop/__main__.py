from nightloop.cli.main import main

main()
