from raybp.cli import main

main()
