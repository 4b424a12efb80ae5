// Cancel and retry. Whatever could waste or repeat work asks first.

import { Problem, post } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";

const PAST = { cancel: "Cancelled", retry: "Queued" };
const FILES = { as_submitted: "As submitted", as_now: "As they are now" };

/** `report` gets `{message, isRefusal}` once the agent has answered. */
export function actionButtons(id, { counts }, report) {
  const unfinished = counts.pending + counts.running + counts.suspended + counts.unreachable;
  const unsuccessful = counts.failed + counts.cancelled + counts.lost + counts.unreachable;
  const button = (verb, label, isPossible, warning) => {
    const onclick = async () => {
      if (!warning || (await ask(`${label} ${id}?`, warning, { yes: `Yes, ${verb}` })))
        report(await send(id, verb));
    };
    return h(
      `button.${verb}`,
      { "aria-disabled": String(!isPossible), onclick: isPossible ? onclick : null },
      label,
    );
  };
  const twice = `${format.count(counts.unreachable, "task")} out of reach may still be running, and would then run twice.`;
  return h(
    "div.actions",
    button("retry", "Retry", unsuccessful > 0, counts.unreachable > 0 && twice),
    button("cancel", "Cancel", unfinished > 0, `This stops ${format.count(unfinished, "unfinished task")}.`),
  );
}

async function send(id, verb, files) {
  try {
    const { tasks, notices = [] } = await post(`jobs/${id}/${verb}`, { files });
    const done = `${PAST[verb]} ${format.count(tasks, "task")}${verb === "retry" ? " to run again" : ""}.`;
    const outcome = tasks > 0 ? done : `There was nothing to ${verb}.`;
    return { message: [outcome, ...notices.map((notice) => `Note: ${notice}.`)].join(" "), isRefusal: false };
  } catch (error) {
    if (error.kind === "files_changed" && !files) {
      const choice = await ask(`Retry ${id} with which files?`, error.message, FILES);
      if (choice) return send(id, verb, choice);
    }
    const unsure = `The agent did not answer, so the ${verb} may not have happened. Check the job's state once it is back.`;
    return { message: error instanceof Problem ? error.message : unsure, isRefusal: true };
  }
}

/** Resolves to the key of the choice that was taken, or to "" for none. */
function ask(question, warning, choices) {
  const answer = (selector, label, value) => h(selector, { onclick: () => dialog.close(value) }, label);
  const dialog = h(
    "dialog.card",
    { "aria-label": question },
    h("h2", question),
    h("p", warning),
    h(
      "div.actions",
      answer("button", "Go back", ""),
      ...Object.entries(choices).map(([value, label]) => answer("button.danger", label, value)),
    ),
  );
  const dismiss = () => dialog.close("");
  addEventListener("hashchange", dismiss);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      removeEventListener("hashchange", dismiss);
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}
