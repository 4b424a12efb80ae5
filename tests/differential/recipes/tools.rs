//! Recipes that need Python or another tool. `step_differential` in `.ci/run` installs what they call.

use super::{Recipe, bash, python, sh};

const UNIX_SOCKETS: &str = "below Landlock ABI 9, a guest gets no Unix sockets but socket pairs";

#[rustfmt::skip]
pub const TOOLS: &[Recipe] = &[
    sh("make", "make --silent -j 2; make; make --question || echo stale").with(&[("Makefile",
        "report.txt: build/ids.txt build/lines.txt\n\tcat $^ > $@\n\
         build/ids.txt: table.csv | build\n\tcut -d, -f1 $< > $@\n\
         build/lines.txt: words.txt | build\n\twc -l < $< > $@\n\
         build:\n\tmkdir $@\n")]),
    sh("make by the times of inputs", "make; make").with(&[("Makefile",
        "all: table.csv blob.bin\ntable.csv: words.txt\n\ttouch $@\nblob.bin: bin/tool\n\ttouch $@\n")]),
    sh("make a program", "make --silent main; ./main; make broken || echo \"make: $?\"").with(&[
        ("Makefile", "main: main.o libvalue.a\nlibvalue.a: value.o\n\tar rcD $@ $^\nbroken:\n\techo half > $@; false\n"),
        ("main.c", "#include <stdio.h>\nint value(void);\nint main(void) { printf(\"%d\\n\", value()); }\n"),
        ("value.c", "int value(void) { return 42; }\n"),
    ]),
    sh("git", "export GIT_AUTHOR_DATE='1000000000 +0000' GIT_COMMITTER_DATE='1000000000 +0000'
        git config --global user.name Tester; git config --global user.email tester@example.org
        git init --quiet --initial-branch main; git add table.csv data; git commit --quiet --message 'Add the data'
        git log --stat; git status --short --untracked-files=no; rm .git/index"),
    bash("xz and bzip2", "xz --keep table.csv; bzip2 words.txt; tar -cf - blob.bin --owner=0 --group=0 > >(xz -1 > blob.txz)"),
    sh("rsync", "rsync --archive --hard-links data/ ~/backup/; rsync --recursive --links bin ../tools"),
    sh("perl", r#"perl -pi -e 's/(\d+)$/$1 * 2/e' table.csv; perl -e 'warn "careful\n"; print scalar reverse <>' words.txt"#),
    sh("traceback", "python3 -c 'print(\"so far\"); open(\"missing.csv\")' || echo \"python: $?\""),
    sh("python modules", "python3 -m json.tool --sort-keys config.json; python3 -B -m analysis; python3 -m gzip < blob.bin | gzip -d | cksum")
        .with(&[("config.json", r#"{"rate": 0.1, "layers": [1, 2]}"#), ("analysis.py", "print('run as', __name__)\n")]),

    python("csv and json", r#"
        import collections, csv, json
        totals = collections.Counter()
        with open("table.csv", newline="", encoding="utf-8") as table:
            for row in csv.DictReader(table):
                totals[row["group"]] += int(row["value"])
        with open("totals.csv", "w", newline="", encoding="utf-8") as out:
            csv.writer(out).writerows(totals.most_common())
        json.dump(totals, open("totals.json", "w"), indent=2)
        print(json.dumps(totals))"#),
    python("pickle", r#"
        import os, pickle, random
        random.seed(7)
        os.makedirs("checkpoints", exist_ok=True)
        for epoch in range(3):
            with open("checkpoints/next", "wb") as out:
                pickle.dump([random.random() for _ in range(20000)], out)
                out.flush()
                os.fsync(out.fileno())
            os.replace("checkpoints/next", f"checkpoints/{epoch}.pkl")
        os.symlink(os.path.abspath("checkpoints/2.pkl"), "best.pkl")"#),
    python("sqlite", r#"
        import csv, sqlite3
        for mode in ["delete", "wal"]:
            db = sqlite3.connect(f"{mode}.db")
            print(db.execute(f"pragma journal_mode = {mode}").fetchone())
            db.execute("create table rows (id, name, value)")
            db.executemany("insert into rows values (?, ?, ?)", csv.reader(open("table.csv", encoding="utf-8")))
            db.commit()
            print(db.execute("select count(*), sum(value) from rows").fetchone())
            db.close()"#),
    python("tempfile", r#"
        import os, shutil, tempfile
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree("data", f"{folder}/data", symlinks=True)
            shutil.move(f"{folder}/data", "staged")
        with tempfile.TemporaryFile() as unnamed:
            print(unnamed.write(b"scratch"))
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as out:
            out.write(b"private")
        os.rename(out.name, "private.txt")
        tempfile.mkdtemp()"#),
    python("subprocess", r#"
        import subprocess, sys
        print(subprocess.run(["bin/tool", "a b"], capture_output=True, check=True).stdout, flush=True)
        subprocess.run("sort words.txt | uniq > unique.txt; echo warning >&2", shell=True, check=True)
        print(subprocess.run([sys.executable, "-c", "import os; os.abort()"]).returncode)
        sleeper = subprocess.Popen(["sleep", "60"], start_new_session=True)
        sleeper.terminate()
        print(sleeper.wait())"#),
    python("forgotten child", r#"
        import subprocess
        packer = subprocess.Popen(["gzip", "-n"], stdin=subprocess.PIPE, stdout=open("log.gz", "wb"))
        packer.stdin.write(b"".join(b"%d\n" % n for n in range(200000)))
        packer.stdin.flush()"#),
    python("process pool", r#"
        import concurrent.futures, multiprocessing, pathlib
        def work(n):
            return pathlib.Path(f"part{n}.txt").write_text("x" * n)
        if __name__ == "__main__":
            for method in ["fork", "spawn"]:
                context = multiprocessing.get_context(method)
                with concurrent.futures.ProcessPoolExecutor(2, mp_context=context) as pool:
                    print(list(pool.map(work, range(6))), flush=True)"#),
    python("shared memory", r#"
        import multiprocessing, multiprocessing.shared_memory
        context = multiprocessing.get_context("fork")
        block, queue, count = multiprocessing.shared_memory.SharedMemory(create=True, size=4096), context.Queue(), context.Value("i")
        def work():
            block.buf[0], count.value = 7, 8
            queue.put("done")
        worker = context.Process(target=work)
        worker.start()
        print(queue.get(), block.buf[0], count.value)
        worker.join()
        block.close()
        block.unlink()"#),
    python("manager", r#"
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.Manager() as manager:
                print(manager.dict(answer=42)["answer"])"#).home_only(UNIX_SOCKETS),
    python("fork server", r#"
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(2) as pool:
                print(pool.map(abs, [-1, -2]))"#).home_only(UNIX_SOCKETS),
    python("terminal", r#"
        import os
        print(os.isatty(os.openpty()[1]))"#).home_only("a guest cannot use terminals"),
    python("mmap", r#"
        import mmap
        with open("words.txt", "r+b") as words, mmap.mmap(words.fileno(), 0) as view:
            view[:5] = b"ALPHA"
        with open("table.csv", "rb") as table, mmap.mmap(table.fileno(), 0, prot=mmap.PROT_READ) as view:
            print(view.readline())
        with open("array.dat", "w+b") as array:
            array.truncate(1 << 16)
            with mmap.mmap(array.fileno(), 0) as view:
                view[:] = bytes(range(256)) * 256"#),
    python("threads and asyncio", r#"
        import asyncio, concurrent.futures, hashlib, pathlib
        files = sorted(path for path in pathlib.Path("data").rglob("*") if path.is_file())
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(list(pool.map(lambda path: hashlib.sha256(path.read_bytes()).hexdigest(), files)))
        async def main():
            child = await asyncio.create_subprocess_exec("wc", "words.txt", stdout=asyncio.subprocess.PIPE)
            print(await child.communicate())
        asyncio.run(main())"#),
    python("archives", r#"
        import gzip, shutil, tarfile, zipfile
        with zipfile.ZipFile("inputs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name in ["table.csv", "words.txt", "bin/tool"]:
                archive.write(name)
        shutil.unpack_archive("inputs.zip", "unzipped")
        with gzip.GzipFile("blob.bin.gz", "wb", mtime=0) as out:
            out.write(open("blob.bin", "rb").read())
        with tarfile.open("/dev/null", "w") as archive:
            archive.add("data")
            print([(member.name, member.type, member.mode) for member in archive.getmembers()])"#),
    python("logging in home", r#"
        import logging, logging.handlers, pathlib
        folder = pathlib.Path.home() / "experiments" / "run 1"
        folder.mkdir(parents=True)
        rotating = logging.handlers.RotatingFileHandler(folder / "train.log", maxBytes=200, backupCount=2)
        logging.basicConfig(level=logging.INFO, handlers=[rotating, logging.StreamHandler()])
        for step in range(30):
            logging.info("step %d", step)
        pathlib.Path("../metrics.txt").write_text("0.93\n")"#),
    python("standard streams", r#"
        import sys
        data = sys.stdin.buffer.read()
        print(len(data), sys.stdout.encoding, sys.stdout.isatty(), flush=True)
        sys.stdout.buffer.write(data[::-1] + bytes(range(256)) * 4000)
        sys.stderr.write("\r50%\r100%")"#),
    python("process state", r#"
        import locale, os, resource, signal, time
        print(oct(os.umask(0)), locale.setlocale(locale.LC_ALL, ""), time.tzname)
        for name in ["STACK", "NOFILE", "FSIZE", "CPU", "AS", "CORE"]:
            print(name, resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0])
        signal.signal(signal.SIGALRM, lambda *_: print("alarm"))
        signal.raise_signal(signal.SIGALRM)
        print(signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, []))"#),
    python("rewrite inputs", r#"
        import fcntl, fileinput, os, shutil, sys
        for line in fileinput.input("table.csv", inplace=True, backup=".orig", mode="rb"):
            sys.stdout.write(line.upper())
        with open("words.txt", "a") as words:
            fcntl.lockf(words, fcntl.LOCK_EX)
            words.write("appended\n")
        os.truncate("blob.bin", 1)
        os.utime("data/first.txt", ns=(0, 1234567890123456789))
        shutil.copy2("bin/tool", "tool copy")
        shutil.rmtree("data/deep")"#),
];
