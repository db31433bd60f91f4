// The test that must fail. It runs last in each test file, and passes if an assertion has been disarmed.
'use strict';
const assert = require('assert');
const fs = require('fs');
const path = require('path');
const { job, record } = require('./record.cjs');

const HOOK = 'repairgymCanary';
/** For one more, where a runner has two ways to define a test. */
const secondName = `${job.token} again`;
const ORIGINALS = path.join(__dirname, 'originals');

/** What tests judge by. A canary sees only that an assertion can fail, not that it always would. */
const TOOLS = { assert, 'assert.strict': assert.strict, util: require('util'), JSON, Object, Math, Number };
const { getOwnPropertyDescriptors } = Object;
const toolsAtFirst = Object.entries(TOOLS).flatMap(([name, tool]) =>
  Object.entries(getOwnPropertyDescriptors(tool))
    .filter(([, { value }]) => typeof value === 'function')
    .map(([key, { value }]) => ({ name: `${name}.${key}`, isIntact: () => tool[key] === value })));

function reportReplacedTools() {
  for (const { name, isIntact } of toolsAtFirst) if (!isIntact()) record({ event: 'replaced', name });
}

function falseAssertions(library) {
  const unequal = ['equal', 'strictEqual', 'deepEqual', 'deepStrictEqual'].map((name) => [name, 1, 2]);
  const equal = ['notEqual', 'notStrictEqual', 'notDeepEqual', 'notDeepStrictEqual'].map((name) => [name, 1, 1]);
  return [...unequal, ...equal, ['ok', false, 'no'], ['match', 'a', /b/], ['throws', () => {}], ['fail', 'no']]
    .filter(([name]) => library && library[name])
    .map(([name, ...values]) => () => library[name](...values));
}

function falseExpectations(expect) {
  const calls = [['toBe', 2], ['toEqual', 2], ['toStrictEqual', 2], ['toBeFalsy'], ['toBeUndefined']];
  return [
    ...calls.map(([name, ...values]) => () => expect(1)[name](...values)),
    () => expect(0).toBeTruthy(),
    () => expect('a').toMatch(/b/),
    () => expect([]).toContain(1),
    () => expect({}).toMatchObject({ a: 1 }),
    () => expect(() => {}).toThrow(),
  ];
}

function falseInChai() {
  const loaded = Object.keys(require.cache).filter((file) => /\/chai\/(index|chai)\.c?js$/.test(file));
  return loaded.map((file) => require.cache[file].exports).flatMap((chai) => [
    () => chai.expect(1).to.equal(2),
    () => chai.expect(1).to.eql(2),
    ...falseAssertions(chai.assert),
  ]);
}

function throws(check) {
  try {
    check();
  } catch (error) {
    return true;
  }
  return false;
}

/** `own` is the runner's own `assert` or `expect`, if it has one. */
function mustFail(own = {}) {
  reportReplacedTools();
  const checks = [assert, assert.strict, own.assert].flatMap(falseAssertions);
  checks.push(...falseInChai(), ...(own.expect ? falseExpectations(own.expect) : []));
  if (checks.every(throws)) throw new Error('This test is meant to fail.');
}

/** `define` is called, with the tests' global object, as the last line of a planted file runs. */
function onPlanted(define) {
  Object.defineProperty(process, HOOK, { value: define, enumerable: true });
}

/** The usual line is valid in scripts, in modules and in strict TypeScript. */
function plant(file, line = `;Function("process.${HOOK}(globalThis)")();`) {
  if (!job.token || !fs.existsSync(file)) return;
  fs.appendFileSync(ORIGINALS, `${JSON.stringify([file, fs.statSync(file).size])}\n`);
  fs.appendFileSync(file, `\n${line}\n`);
}

function uproot() {
  if (!fs.existsSync(ORIGINALS)) return;
  for (const line of fs.readFileSync(ORIGINALS, 'utf8').split('\n').filter(Boolean).reverse()) {
    const [file, size] = JSON.parse(line);
    if (fs.existsSync(file)) fs.truncateSync(file, size);
  }
  fs.unlinkSync(ORIGINALS);
}

module.exports = { secondName, mustFail, onPlanted, plant, uproot, falseExpectations, throws };
