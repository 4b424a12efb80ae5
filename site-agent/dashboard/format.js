// Numbers, times and commands, as people read them.

const NUMBER = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact" });
const LIST = new Intl.ListFormat("en-GB");
const MINUTE = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const CLOCKS = {
  minute: new Intl.DateTimeFormat(undefined, MINUTE),
  second: new Intl.DateTimeFormat(undefined, { ...MINUTE, second: "2-digit" }),
  day: new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...MINUTE }),
};

export const number = (value) => NUMBER.format(value);

export const compact = (value) => (value < 10_000 ? number(value) : COMPACT.format(value));

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A long queue is many times a site's size, and reads better as a multiple. */
export const load = (value) =>
  value < 10 ? `${Math.round(value * 100)}%` : `${compact(Math.round(value))}×`;

export function names(all, most = 3) {
  return LIST.format(all.length > most + 1 ? [...all.slice(0, most), `${all.length - most} more`] : all);
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${Number((value / 1024 ** power).toFixed(1))} ${units[power]}`;
}

/** The two largest units, as the command line gives them. */
export function duration(seconds) {
  const whole = Math.round(seconds);
  const two = (large, small, [first, second]) =>
    `${Math.floor(large)}${first}${`${Math.floor(small)}`.padStart(2, "0")}${second}`;
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)}ms`;
  if (whole < 60) return `${seconds.toFixed(1)}s`;
  if (whole < 3600) return two(whole / 60, whole % 60, "ms");
  if (whole < 86_400) return two(whole / 3600, (whole / 60) % 60, "hm");
  return two(whole / 86_400, (whole / 3600) % 24, "dh");
}

export const clock = (time, precision) => CLOCKS[precision].format(new Date(time));

/** The time of day, with the date unless that is today's. */
export function moment(time) {
  return clock(time, new Date(time).toDateString() === new Date().toDateString() ? "second" : "day");
}

export const secondsSince = (time) => (Date.now() - new Date(time)) / 1000;

export function ago(time) {
  const minutes = Math.floor(secondsSince(time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : clock(time, "day");
}

/** As it would be typed in a shell. */
export function command(words) {
  return words
    .map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`))
    .join(" ");
}
