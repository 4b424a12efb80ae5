//! Recipes that need only a C compiler and the tools of a base system.

use super::{Recipe, bash, sh};

#[rustfmt::skip]
pub const SHELL: &[Recipe] = &[
    // Pipelines.
    sh("nothing", ":"),
    sh("word count", r#"tr -s ' \t' '\n' < words.txt | sort | uniq -c | sort -k1,1nr -k2 | tee counts.txt | head -n 3"#),
    sh("awk", r#"mkdir groups
        awk -F, 'NR > 1 { sum[$2] += $3; print > ("groups/" $2 ".csv") } END { for (g in sum) print g, sum[g] }' table.csv | sort"#),
    sh("sort on disk", "seq 30000 | sort -r -S 64K -o reversed.txt; cksum reversed.txt"),
    sh("split", "mkdir parts; seq 150 | split -l 1 -a 3 - parts/p; cat parts/* | wc -l"),
    sh("gzip", "gzip -c table.csv > packed.csv.gz; gzip -dc packed.csv.gz | cut -d, -f2 | sort -u; gzip -n < blob.bin"),
    sh("tar", "tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -czf data.tgz data; tar -tvf data.tgz"),
    sh("untar", "mkdir unpacked; tar -cSf - data bin | tar -xpf - -C unpacked"),
    sh("xargs", "mkdir squares; seq 12 | xargs -P 4 -I @ sh -c 'echo $((@ * @)) > squares/@.txt'"),
    sh("closed pipe", "yes | head -n 2; { seq 1000000 || echo \"seq: $?\" >&2; } | head -n 1"),
    sh("here document", "cat > settings.ini <<END\n[run]\nrows = $(wc -l < table.csv)\nEND\ncat settings.ini"),

    // What a command sees.
    sh("look at the inputs", r#"find data bin table.csv -printf '%p %y %m %l\n' | sort
        find data bin table.csv -type f -printf '%p %s %n %T@\n' | sort
        find data -type f -print0 | sort -z | xargs -0 cksum"#),
    sh("private directories", r#"stat -c %a . .. ~ "$TMPDIR""#),
    sh("locale and zone", "date -d @1000000000; printf 'naïve' | wc -m; ls data"),
    bash("limits", "for limit in c d f n s t v; do ulimit -S -$limit; done; umask -S"),
    // The last seven digits have the standard signals. Above them are the C library's own.
    sh("signal state", r"sed -En 's/^Sig(Blk|Ign):.*(.{7})$/\1 \2/p' /proc/self/status"),
    sh("no terminal", "for fd in 0 1 2; do [ -t $fd ] || echo \"$fd is no terminal\"; done"),
    sh("devices", "head -c 9 /dev/urandom | wc -c; head -c 4 /dev/zero | od -c; echo x | tee /dev/full > /dev/null || echo full"),

    // Output.
    sh("large output", "seq 200000; seq 30000 >&2"),
    sh("binary output", r#"cat blob.bin; printf '\0\377\r\n\033[31m'; printf '\0\376\033[0m\r' >&2"#),
    sh("one long line", r#"head -c 300000 /dev/zero | tr '\0' x; printf 'no newline' >&2"#),
    sh("many small writes", r#"i=0; while [ $i -lt 300 ]; do echo "out $i"; printf '\r%d%%' $i >&2; i=$((i + 1)); done"#),
    sh("output by name", "echo one; echo two > /dev/stdout; echo three >> /dev/stdout; echo four | tee /dev/stderr; echo five > /dev/fd/2"),
    sh("closed output", "echo before; exec > after.log 2>&1; echo after; ls no-such-file || echo $?").last(),

    // Background processes.
    bash("process substitution", "diff <(sort words.txt) <(sort -u words.txt) > repeats.diff || echo differ; paste <(seq 3) <(seq 4 6)"),
    bash("compress in the background", "seq 100000 > >(gzip -n > numbers.gz)"),
    bash("tee to two", "tee >(cksum > blob.sum) >(gzip -n > blob.gz) < blob.bin > /dev/null"),
    bash("log with tee", "exec > >(tee run.log); echo answer; seq 20000").last(),
    bash("log both streams", "exec > >(tee out.log) 2> >(sort | tee err.log >&2); echo result; echo b >&2; echo a >&2").last(),
    bash("coprocess", r#"coproc cat; echo ping >&"${COPROC[1]}"; read -r reply <&"${COPROC[0]}"; echo "$reply""#),
    sh("wait for workers", "for n in 1 2 3; do seq $((n * 1000)) > worker$n.txt & done; wait; cat worker?.txt | wc -l"),
    sh("forgotten worker", "{ seq 100000 | sort -r > forgotten.txt; echo 'worker done'; } &").last(),
    sh("detached worker", "setsid nohup sh -c 'seq 100000 | gzip -n > detached.gz' > detached.log 2>&1 &"),
    sh("stopped monitor", "timeout 0.05 sleep 60 || echo \"timeout: $?\""),
    sh("named pipe", "mkfifo queue; sort -r < queue > queued.txt & seq 1000 > queue; wait"),
    sh("traps", r#"trap 'echo cleaned > cleanup.txt' EXIT; sh -c 'trap "echo caught" USR1; kill -USR1 $$; echo after'"#),
    sh("lock", "flock results.lock sh -c 'flock -n results.lock true || echo held'"),

    // Files outside the directory.
    sh("write in home", "mkdir -p ~/res/run1 ~/res/empty; cp table.csv ~/res/run1; echo 42 > ~/answer; ls ~/res"),
    sh("settings and caches", "mkdir -p ~/.cache/tool ~/.tool; echo 1 > ~/.cache/tool/index; echo 2 > ~/.tool/model; echo 3 > ~/.toolrc"),
    sh("write above", "mkdir -p ../figures; cp blob.bin ../figures/plot.png; wc -l < words.txt > ../summary.txt"),
    sh("temporary files", r#"work=$(mktemp -d); sort words.txt > "$work/sorted"; mv "$work/sorted" sorted.txt; cp blob.bin "$work""#),
    sh("links between places", r#"echo 1 > ~/kept; echo 2 > ../above; echo 3 > here.txt; mkdir refs
        ln -s ~/kept refs/kept; ln -s ../../above refs/above; ln -s "$PWD/here.txt" refs/here; ln -s "$PWD/here.txt" ~/back"#),
    sh("hard links between places", r#"seq 5000 > "$TMPDIR/model"; ln "$TMPDIR/model" model.bin; ln model.bin ~/model.bin; ln model.bin ../model.bin"#),
    sh("move inputs away", "mv data ~/data; mv table.csv ..; cp -R bin ../backup").last(),
    sh("remove TMPDIR", r#"sort words.txt > "$TMPDIR/sorted"; cp "$TMPDIR/sorted" kept.txt; rm -r "$TMPDIR""#).last()
        .home_only("under a root agent, the folder that holds TMPDIR is root's"),
    sh("write in /tmp", r#"file=$(mktemp /tmp/gridlb-test.XXXXXXXX); sort words.txt > "$file"; cksum < "$file"; rm "$file""#)
        .home_only("a guest can write only in its own directories"),

    // Changed inputs.
    sh("sed in place", "sed -i s/alpha/omega/ words.txt; sed -i.bak 2d table.csv; sed -i s/absent// data/deep/er/leaf.txt").last(),
    sh("same bytes", "text=$(cat table.csv); printf '%s\\n' \"$text\" > table.csv; touch blob.bin").last(),
    sh("edit and keep the time", "touch -r words.txt stamp; printf A | dd of=words.txt conv=notrunc status=none; touch -r stamp words.txt").last(),
    sh("append through a link", "echo more >> data/latest; tail -n 1 data/twin.txt").last(),
    sh("patch a sparse input", "printf patch | dd of=data/sparse.img bs=1 seek=500000 conv=notrunc status=none").last(),
    sh("chmod inputs", "chmod 604 table.csv; chmod +x words.txt; chmod 711 data/deep"),
    sh("chmod everything", "chmod -R go-rwx,a-w bin data table.csv").last(),
    sh("clean up", r#"wc -c < words.txt > ~/size; cp blob.bin "$TMPDIR"; rm -rf bin data table.csv words.txt blob.bin "$TMPDIR"/*"#).last(),
    sh("rename inputs", "mv table.csv table.old; mv data/deep data/moved; mv words.txt swap; mv blob.bin words.txt; mv swap blob.bin").last(),
    sh("remove inputs", "rm words.txt data/deep/er/leaf.txt; gzip table.csv; rm -r bin; echo 'a file now' > bin").last(),
    sh("replace an input with a folder", "rm blob.bin; mkdir blob.bin; echo 1 > blob.bin/part; ln -sfn deep/er data/latest").last(),

    // Programs.
    sh("programs among the inputs", r#"bin/tool 'two words' '' '*'; PATH=$PWD/bin:$PATH; tool found; bin/shell -c 'echo compiled'"#),
    sh("write a script and run it", r#"printf '#!/bin/sh\necho generated\n' > generated.sh; chmod +x generated.sh; ./generated.sh"#),
    sh("compile", "cc -o simulate simulate.c; ./simulate").with(&[("simulate.c", r#"#include <stdio.h>
        int main(void) { FILE *f = fopen("state.bin", "wb"); for (int i = 0; i < 5000; i++) fwrite(&i, sizeof i, 1, f); puts("done"); }"#)]),

    // The shapes of results.
    sh("copy the inputs", "cp -a data archive; cp -rL data/deep data/latest archive/empty; cp -p table.csv table.copy"),
    sh("odd names", r#"mkdir odd 'odd/a folder'; cd odd
        for name in 'a b' -n '*' '[x]' "it's" 'ü数' 'a\b' ' ' ... 'a folder/%s' "$(printf 'new\nline')" "$(printf 'bad\377')" "$(printf %0255d 0)"
        do printf %s "$name" > "./$name"; done"#),
    sh("long paths", r#"path=$(printf 'a-rather-long-folder-name/%.0s' $(seq 25)); mkdir -p "$path"; echo 1 > "${path}leaf"; ln -s "${path}leaf" far"#),
    sh("empty things", "mkdir -p hollow/a/b hollow/c; : > hollow/zero; touch DONE"),
    sh("modes", "mkdir -p modes/frozen modes/shared modes/group; cd modes; touch frozen/a secret none open setuid
        chmod 444 frozen/a; chmod 555 frozen; chmod 1777 shared; chmod 2750 group; chmod 600 secret; chmod 0 none; chmod 666 open; chmod 4755 setuid"),
    sh("times", "mkdir dated; touch dated/a; ln -s a dated/b; touch -h -d 2011-11-11T11:11:11.123456789Z dated/a dated/b dated; touch -d @0 epoch"),
    sh("symbolic links", "mkdir -p runs/3; echo 1 > runs/3/model.pt; ln -s 3 runs/last; ln -s runs/3/model.pt best.pt
        ln -s nowhere dangling; ln -s loop loop; ln -s /bin/sh system; ln -s table.csv source.csv"),
    sh("hard links", "mkdir snapshots; seq 20000 > snapshots/1; ln snapshots/1 snapshots/2; ln snapshots/1 newest; ln blob.bin blob.alias"),
    sh("holes", "truncate -s 8M disk.img nothing.img; seq 3000 | dd of=disk.img bs=1M seek=3 conv=notrunc status=none; head -c 200000 /dev/zero > zeros.img"),
    sh("checkpoints", "for step in 1 2 3; do seq $((step * 5000)) > checkpoint.tmp; mv checkpoint.tmp checkpoint; done"),
];
