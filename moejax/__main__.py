from moejax.cli.main import main

raise SystemExit(main())
