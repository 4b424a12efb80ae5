// Cancel and retry. Whatever could waste or repeat work asks first.

import { Problem, post } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";

const PAST = { cancel: "Cancelled", retry: "Queued" };

/** `report` gets `{message, isRefusal}` once the agent has answered. */
export function actionButtons(id, { counts }, report) {
  const unfinished = counts.pending + counts.running + counts.suspended + counts.unreachable;
  const unsuccessful = counts.failed + counts.cancelled + counts.lost + counts.unreachable;
  const button = (verb, label, isPossible, warning) => {
    const onclick = async () => {
      if (!warning || (await confirmed(`${label} ${id}?`, warning, `Yes, ${verb}`)))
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

async function send(id, verb) {
  try {
    const { tasks } = await post(`jobs/${id}/${verb}`);
    const done = `${PAST[verb]} ${format.count(tasks, "task")}${verb === "retry" ? " to run again" : ""}.`;
    return { message: tasks > 0 ? done : `There was nothing to ${verb}.`, isRefusal: false };
  } catch (error) {
    const unsure = `The agent did not answer, so the ${verb} may not have happened. Check the job's state once it is back.`;
    return { message: error instanceof Problem ? error.message : unsure, isRefusal: true };
  }
}

function confirmed(question, warning, yes) {
  const answer = (selector, label, value) => h(selector, { onclick: () => dialog.close(value) }, label);
  const dialog = h(
    "dialog.card",
    { "aria-label": question },
    h("h2", question),
    h("p", warning),
    h("div.actions", answer("button", "Go back", ""), answer("button.danger", yes, "yes")),
  );
  const dismiss = () => dialog.close("");
  addEventListener("hashchange", dismiss);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      removeEventListener("hashchange", dismiss);
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
