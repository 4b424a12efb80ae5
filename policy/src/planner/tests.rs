//! Tests the planner against brute force, and against the heuristics written the plain way.

use fastrand::Rng;

use super::*;

const NEVER: f64 = f64::INFINITY;

/// Draws a matrix of whole times, so that sums are exact. It has zeros, ties, and machines that cannot run a task.
fn random_matrix(seed: u64, most_tasks: usize, most_machines: usize) -> RunTimeMatrix {
    let mut random = Rng::with_seed(seed);
    let (tasks, machines) = (random.usize(..=most_tasks), random.usize(1..=most_machines));
    let (longest, barred) = ([1, 9, 1_000][random.usize(..3)], [0.0, 0.4][random.usize(..2)]);
    let mut times = Vec::new();
    for _ in 0..tasks {
        let open = random.usize(..machines);
        times.extend((0..machines).map(|machine| {
            if machine != open && random.f64() < barred { NEVER } else { random.u32(..=longest).into() }
        }));
    }
    RunTimeMatrix::new(machines, times).unwrap()
}

/// `urgency` sees a task, and its ends in rising order.
fn plainly(matrix: &RunTimeMatrix, urgency: impl Fn(usize, &[f64]) -> f64) -> Vec<usize> {
    let mut assignment = vec![None; matrix.tasks()];
    let mut loads = vec![0.0; matrix.machines()];
    for _ in 0..matrix.tasks() {
        let offers = (0..matrix.tasks()).filter(|&task| assignment[task].is_none()).map(|task| {
            let ends: Vec<f64> = matrix.row(task).iter().zip(&loads).map(|(a, b)| a + b).collect();
            let mut rising = [&ends[..], &[NEVER]].concat();
            rising.sort_by(f64::total_cmp);
            (urgency(task, &rising), task, ends.iter().position(|&end| end == rising[0]).unwrap())
        });
        let (_, task, machine) = offers.min_by(|a, b| b.0.total_cmp(&a.0)).unwrap();
        assignment[task] = Some(machine);
        loads[machine] += matrix.time(task, machine);
    }
    assignment.into_iter().flatten().collect()
}

fn optimum(matrix: &RunTimeMatrix) -> f64 {
    let (tasks, machines) = (matrix.tasks() as u32, matrix.machines());
    let nth = |n: usize| (0..tasks).map(|task| n / machines.pow(task) % machines).collect();
    (0..machines.pow(tasks)).map(|n| Mapping::of(matrix, nth(n)).makespan).fold(NEVER, f64::min)
}

#[test]
fn the_heuristics_choose_as_their_plain_versions_do() {
    for seed in 0..300 {
        let matrix = random_matrix(seed, 20, 6);
        let chosen = |algorithm| map(&matrix, algorithm, 0).assignment;
        assert_eq!(chosen(Algorithm::MinMin), plainly(&matrix, |_, ends| -ends[0]), "{seed}");
        assert_eq!(chosen(Algorithm::MaxMin), plainly(&matrix, |_, ends| ends[0]), "{seed}");
        assert_eq!(chosen(Algorithm::Sufferage), plainly(&matrix, |_, ends| ends[1] - ends[0]), "{seed}");
    }
}

#[test]
fn bnpp_follows_the_published_formula() {
    let mut random = Rng::with_seed(1);
    for _ in 0..100 {
        let matrix = RunTimeMatrix::new(4, (0..48).map(|_| random.f64()).collect()).unwrap();
        let ave: Vec<f64> = (0..4).map(|j| matrix.rows().map(|row| row[j]).sum::<f64>() / 12.0).collect();
        let d = |i, _: &[f64]| (0..4).map(|j| ave[j] / ave.iter().sum::<f64>() * matrix.time(i, j)).sum();
        assert_eq!(map(&matrix, Algorithm::Bnpp, 0).assignment, plainly(&matrix, d));
    }
}

#[test]
fn every_mapping_is_whole_and_the_default_is_never_beaten_at_any_effort() {
    for seed in 0..300 {
        let (matrix, effort) = (random_matrix(seed, 30, 8), [0, 1, 100, 3_000, 20_000][seed as usize % 5]);
        let default = map(&matrix, Algorithm::Default, effort);
        for algorithm in Algorithm::ALL {
            let mapping = map(&matrix, algorithm, effort);
            assert_eq!(mapping.assignment.len(), matrix.tasks());
            assert_eq!(mapping, Mapping::of(&matrix, mapping.assignment.clone()));
            assert!(default.makespan <= mapping.makespan && mapping.makespan < NEVER, "{seed} {algorithm}");
            assert!(algorithm != Algorithm::Default || mapping == default, "{seed} did not repeat");
        }
    }
}

#[test]
fn the_default_stops_by_itself_on_tiny_matrices_and_nearly_always_at_the_optimum() {
    let missed = (0..400).filter(|&seed| {
        let matrix = random_matrix(seed, 7, 3);
        map(&matrix, Algorithm::Default, u64::MAX).makespan != optimum(&matrix)
    });
    let missed: Vec<_> = missed.collect();
    assert!(missed.len() <= 4, "{missed:?}");
}

#[test]
fn prices_never_rule_out_the_optimum() {
    for seed in 0..200 {
        let matrix = random_matrix(seed, 6, 3);
        let optimum = optimum(&matrix);
        if optimum > 0.0 {
            let bound = machine_prices::prices(&matrix, optimum + 1.0, &mut StepBudget(2_000)).bound;
            assert!(bound <= optimum * (1.0 + descent::ROUNDING_ERROR), "{seed}");
        }
    }
}

#[test]
fn a_bad_matrix_says_where() {
    let error = |machines, times: &[f64]| RunTimeMatrix::new(machines, times.into()).unwrap_err();
    assert_eq!(error(0, &[]), BadMatrix::NoMachines);
    assert_eq!(error(2, &[1.0; 3]), BadMatrix::Ragged { times: 3, machines: 2 });
    assert_eq!(error(2, &[1.0, NEVER, NEVER, NEVER]), BadMatrix::Nowhere { task: 1 });
    for time in [-1.0, f64::NAN, -NEVER, f64::MAX] {
        assert_eq!(error(2, &[1.0, 1.0, time, 1.0]), BadMatrix::Time { task: 1, machine: 0 });
    }
}

#[test]
fn names_are_read_in_any_case() {
    for algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().to_uppercase().parse(), Ok(algorithm));
    }
    assert!("fastest".parse::<Algorithm>().unwrap_err().to_string().contains("use default, bnpp"));
}
