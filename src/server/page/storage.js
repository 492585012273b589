// Settings and conversations, in this browser's local storage. Each conversation has a key of its own, so that two
// tabs do not overwrite each other's.
import { showNotice } from "./dom.js";

const SETTINGS = "roton.v1.settings";
const CHAT = "roton.v1.chat.";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    showNotice("This could not be saved. If the browser's storage is full, delete some conversations.");
  }
}

export const settings = read(SETTINGS) ?? {};
export const saveSettings = (values) => write(SETTINGS, Object.assign(settings, values));

export const newChat = () => ({ id: Math.random().toString(36).slice(2), messages: [] });
export const saveChat = (chat) => write(CHAT + chat.id, { ...chat, changed: Date.now() });
export const loadChat = (id) => read(CHAT + id);
export const deleteChat = (id) => localStorage.removeItem(CHAT + id);

export function savedChats() {
  const chats = Object.keys(localStorage).filter((key) => key.startsWith(CHAT)).map(read);
  return chats.filter((chat) => chat?.messages?.length).sort((a, b) => b.changed - a.changed);
}
