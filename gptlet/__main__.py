from gptlet.commands import main

raise SystemExit(main())
