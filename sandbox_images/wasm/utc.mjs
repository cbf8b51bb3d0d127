// Emscripten takes local time from JavaScript's Date, which on Windows ignores TZ and shows the
// host's zone. These replace its functions, so that local time is UTC everywhere.

const TM_ISDST = 32; // followed by tm_gmtoff
const NAME = [..."UTC\0"].map((letter) => letter.charCodeAt(0));

export function useUtc(env, getMemory) {
  const bytes = (address, length) => new Uint8Array(getMemory().buffer, address >>> 0, length);
  const replacements = {
    _tzset_js(offset, daylight, ...names) {
      for (const number of [offset, daylight]) bytes(number, 4).fill(0);
      for (const name of names) bytes(name, NAME.length).set(NAME);
    },
    _localtime_js(time, tm) {
      bytes(tm + TM_ISDST, 8).fill(0);
      return env._gmtime_js(time, tm);
    },
    _mktime_js(tm) {
      bytes(tm + TM_ISDST, 8).fill(0);
      // timegm leaves fields such as the 32nd of a month as they are; mktime must carry them over.
      const time = env._timegm_js(tm);
      env._gmtime_js(time, tm);
      return time;
    },
  };
  for (const [name, replacement] of Object.entries(replacements)) {
    env[name] = Object.assign(replacement, { sig: env[name].sig });
  }
}
