//! Ordinary programs, run as guests.

use super::{guest, python};
use crate::test_site::{PYTHON, TestSite, script};
use crate::{Tests, tests};

/// These need only Python and a C compiler.
pub const TESTS: Tests = tests![
    threads_and_subprocesses_work,
    multiprocessing_works_with_each_start_method,
    a_guest_changes_the_modes_and_times_of_its_own_files,
    a_compiler_works,
];

/// These need the tools that `.ci/run sandbox` installs.
pub const WITH_TOOLS: Tests = tests![
    git_works,
    pip_installs_a_package,
    r_works,
    mpirun_works_within_the_job,
    a_data_loader_has_workers
];

#[track_caller]
fn assert_prints(launch: gridlb_runner::Launch, expected: &str) {
    assert_eq!(TestSite::new().stdout(&guest(launch, &[])), expected);
}

fn threads_and_subprocesses_work() {
    let code = "import asyncio, subprocess
asyncio.run(asyncio.to_thread(subprocess.run, ['echo', 'hello']))
child = subprocess.Popen(['sleep', '999'])
child.terminate()
print(child.wait())";
    assert_prints(python(code), "hello\n-15\n");
}

fn multiprocessing_works_with_each_start_method() {
    let code = "import multiprocessing
from multiprocessing.shared_memory import SharedMemory
def fill(name):
    memory = SharedMemory(name)
    memory.buf[0] = 7
if __name__ == '__main__':
    for method in ['fork', 'spawn', 'forkserver']:
        context = multiprocessing.get_context(method)
        memory = SharedMemory(create=True, size=1)
        with context.Pool(2) as pool, context.Manager() as manager:
            pool.apply(fill, [memory.name])
            print(pool.map(abs, [-1, -2]), manager.list([3])[0], memory.buf[0])
        memory.unlink()";
    assert_prints(python(code), &"[1, 2] 3 7\n".repeat(3));
}

fn a_guest_changes_the_modes_and_times_of_its_own_files() {
    let text = "set -e; echo echo ran >tool; chmod +x tool; touch -d @7 tool; cp -p tool copy
                mkdir to; tar c copy | tar x -C to; mv to/copy $TMPDIR; $TMPDIR/copy; stat -c %Y $TMPDIR/copy";
    assert_prints(script(text), "ran\n7\n");
}

fn a_compiler_works() {
    assert_prints(script("echo 'int main() { return 7; }' >a.c && cc a.c && ./a.out; echo $?"), "7\n");
}

fn git_works() {
    let text = "set -e; git init -q one; cd one; echo 42 >answer; git add .
                git -c user.name=Ada -c user.email=ada@example.org commit -qm first; git gc -q
                git clone -q . ../two; cat ../two/answer";
    assert_prints(script(text), "42\n");
}

fn pip_installs_a_package() {
    let text = format!(
        r#"set -e; mkdir -p src/tool-1.dist-info; cd src; echo 'def main(): print(42)' >tool.py; cd tool-1.dist-info
           printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' >METADATA; touch RECORD
           printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
           printf '[console_scripts]\ntool = tool:main\n' >entry_points.txt
           cd ..; {PYTHON} -m zipfile -c ../tool-1-py3-none-any.whl *; cd $TMPDIR
           {PYTHON} -m venv env; env/bin/pip install -q --no-index $OLDPWD/../*.whl; env/bin/tool"#
    );
    assert_prints(script(&text), "42\n");
}

fn r_works() {
    let text = "Rscript -e 'library(parallel); cat(unlist(mclapply(1:2, sqrt, mc.cores = 2))[1], \"\")
                            cluster <- makeCluster(2); cat(unlist(parLapply(cluster, 1:2, abs))); stopCluster(cluster)'";
    assert_prints(script(text), "1 1 2");
}

fn mpirun_works_within_the_job() {
    let text = r#"set -e; cat >sum.c <<END
#include <mpi.h>
#include <stdio.h>
int main() {
    int rank, sum;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Reduce(&rank, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", sum);
    return MPI_Finalize();
}
END
mpicc sum.c; mpirun --oversubscribe -n 3 ./a.out"#;
    assert_prints(script(text), "3\n");
}

fn a_data_loader_has_workers() {
    let code = "import torch
print(sum(int(batch.sum()) for batch in torch.utils.data.DataLoader(torch.arange(100), batch_size=10, num_workers=2)))";
    assert_prints(python(code), "4950\n");
}
