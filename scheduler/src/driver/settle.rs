//! The steps with which a site acts on its new state after every event or command, and why they come in this order.

use crate::Site;

impl Site {
    /// Draws every conclusion from the present state. Each entry point ends here.
    ///
    /// The site first uses its own cores, since only the tasks that still wait after that should move, and only the
    /// cores that are still free should be lent. Each later step reads what the steps before it have changed.
    pub(crate) fn settle(&mut self) {
        self.fill_own_cores();
        // A takeover changes the master that the steps below talk to.
        self.drive_standby();
        // Offers take tasks out of the queue, so they come before the load is measured.
        self.offer_to_lenders();
        let load = self.load_now();
        self.report_load(load);
        self.ask_for_room(load);
        // A master has just told itself its own load and request, and can match those in the same pass.
        self.introduce();
        // It may have introduced an asker to itself, which is then answered at once.
        self.lend_room();
        // This comes last, so that the backup's copy of the load table has every change above.
        self.drive_master();
    }

    /// Repeats until the site has nothing more to tell itself about its own tasks, as one can end in any step.
    fn fill_own_cores(&mut self) {
        loop {
            self.evict_if_drained();
            // The news of ended tasks goes first: it queues retries and ends jobs.
            while let Some(message) = self.out.poll_loopback() {
                self.receive_handoff(self.me, message);
            }
            // An ended job lets the jobs that follow it into the queue.
            self.job_table.retire_ended(self.now.wall, &mut self.out);
            // Bids decide whose turn it is, so they come before any start.
            self.bid_if_due();
            self.start_what_fits();
            // The last step has suspended the tasks that held reserved cores.
            self.use_reservations();
            // Tasks in a cluster's queue get only the cores that no waiting task wants.
            self.recall_to_home();
            if !self.out.has_loopback() {
                break;
            }
        }
    }
}
