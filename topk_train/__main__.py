from topk_train.cli.main import main

if __name__ == "__main__":
    main()
