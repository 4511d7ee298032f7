from rlx.process.serve import main

main()
