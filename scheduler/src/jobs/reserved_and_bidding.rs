//! Jobs that are queued apart from the rest for a time, because they wait for a reservation or have a bid.

use common::JobNo;

use super::job_table::JobTable;

impl JobTable {
    pub fn open_reservation(&mut self, number: JobNo) {
        self.reservations.insert(number);
    }

    /// Ends a reservation. Its jobs that still wait join the queue.
    pub fn close_reservation(&mut self, number: JobNo) {
        self.reservations.remove(&number);
        for job in self.reserved_jobs(number).collect::<Vec<_>>() {
            self.unreserve(number, job);
        }
    }

    pub fn unreserve(&mut self, number: JobNo, job: JobNo) {
        self.reserved.remove(&(number, job));
        self.live(job).is_reserved = false;
        self.requeue(job);
    }

    pub fn is_reservation_open(&self, number: JobNo) -> bool {
        self.reservations.contains(&number)
    }

    pub fn has_reserved_jobs(&self) -> bool {
        !self.reserved.is_empty()
    }

    pub fn reserved_jobs(&self, number: JobNo) -> impl Iterator<Item = JobNo> + '_ {
        self.reserved.range((number, JobNo(0))..=(number, JobNo(u64::MAX))).map(|&(_, job)| job)
    }

    /// Queues a job under its bid, or with 0 among the rest. A job is apart only while it pays, or an empty budget
    /// would buy a share.
    pub fn set_bidder(&mut self, number: JobNo, bidder: u64) {
        if self.get(number).is_some_and(|live| live.group.bidder != bidder) {
            self.live(number).group.bidder = bidder;
            self.requeue(number);
        }
    }
}
